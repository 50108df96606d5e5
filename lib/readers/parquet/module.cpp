#include "readers/parquet/module.h"

#include <arrow/array.h>
#include <arrow/io/file.h>
#include <arrow/memory_pool.h>
#include <arrow/record_batch.h>
#include <arrow/scalar.h>
#include <parquet/arrow/reader.h>
#include <parquet/arrow/schema.h>
#include <parquet/file_reader.h>

#include <charconv>

#include "readers/characters.h"

namespace trainer {
namespace {

void check(const arrow::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.message());
}

template <class T>
T checked(arrow::Result<T> result) {
  check(result.status());
  return std::move(result).ValueUnsafe();
}

/// `exact_objects` is outside any struct that is to be exact, and `exact` is inside one.
enum class Style { plain, exact_objects, exact };

void append_json(std::string& json, const arrow::Array& array, int64_t i, Style style);

template <class Array>
void append_string(std::string& json, const arrow::Array& array, int64_t i) {
  append_json_string(json, static_cast<const Array&>(array).GetView(i));
}

template <class Array>
void append_integer(std::string& json, const arrow::Array& array, int64_t i) {
  std::array<char, 24> digits{};
  json.append(digits.data(),
              std::to_chars(digits.begin(), digits.end(), static_cast<const Array&>(array).Value(i)).ptr);
}

template <class Array>
void append_list(std::string& json, const arrow::Array& array, int64_t i, Style style) {
  const auto& list = static_cast<const Array&>(array);
  json += '[';
  for (int64_t k = 0; k < list.value_length(i); ++k) {
    if (k > 0) json += ',';
    append_json(json, *list.values(), list.value_offset(i) + k, style);
  }
  json += ']';
}

void append_struct(std::string& json, const arrow::StructArray& array, int64_t i, Style style) {
  const arrow::StructType& type = *array.struct_type();
  json += '{';
  const size_t first = json.size();
  for (int k = 0; k < array.num_fields(); ++k) {
    const std::string& name = type.field(k)->name();
    if (style != Style::plain && array.field(k)->IsNull(i)) {
      const bool is_content = (name == "content" && type.GetFieldIndex("role") >= 0) ||
                              (name == "value" && type.GetFieldIndex("from") >= 0);
      if (!is_content) continue;
    }
    if (json.size() > first) json += ',';
    append_json_string(json, name);
    json += ':';
    append_json(json, *array.field(k), i, style == Style::plain ? style : Style::exact);
  }
  json += '}';
}

void append_other(std::string& json, const arrow::Array& array, int64_t i, Style style) {
  const std::string text = checked(array.GetScalar(i))->ToString();
  const bool is_number = arrow::is_floating(array.type_id()) && text.find('n') == std::string::npos;  // nan, inf
  if (style != Style::exact || !(is_number || array.type_id() == arrow::Type::BOOL))
    return append_json_string(json, text);
  json += is_number && text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
}

void append_json(std::string& json, const arrow::Array& array, int64_t i, Style style) {
  using arrow::Type;
  if (array.IsNull(i)) {
    json += "null";
    return;
  }
  // clang-format off
  switch (array.type_id()) {
    case Type::STRING: case Type::BINARY: return append_string<arrow::BinaryArray>(json, array, i);
    case Type::LARGE_STRING: case Type::LARGE_BINARY: return append_string<arrow::LargeBinaryArray>(json, array, i);
    case Type::INT8: return append_integer<arrow::Int8Array>(json, array, i);
    case Type::INT16: return append_integer<arrow::Int16Array>(json, array, i);
    case Type::INT32: return append_integer<arrow::Int32Array>(json, array, i);
    case Type::INT64: return append_integer<arrow::Int64Array>(json, array, i);
    case Type::UINT8: return append_integer<arrow::UInt8Array>(json, array, i);
    case Type::UINT16: return append_integer<arrow::UInt16Array>(json, array, i);
    case Type::UINT32: return append_integer<arrow::UInt32Array>(json, array, i);
    case Type::UINT64: return append_integer<arrow::UInt64Array>(json, array, i);
    case Type::LIST: case Type::MAP: return append_list<arrow::ListArray>(json, array, i, style);
    case Type::LARGE_LIST: return append_list<arrow::LargeListArray>(json, array, i, style);
    case Type::FIXED_SIZE_LIST: return append_list<arrow::FixedSizeListArray>(json, array, i, style);
    case Type::STRUCT: return append_struct(json, static_cast<const arrow::StructArray&>(array), i, style);
    case Type::DICTIONARY: {
      const auto& encoded = static_cast<const arrow::DictionaryArray&>(array);
      return append_json(json, *encoded.dictionary(), encoded.GetValueIndex(i), style);
    }
    default: return append_other(json, array, i, style);
  }
  // clang-format on
}

void collect_leaves(const parquet::arrow::SchemaField& field, std::vector<int>& leaves) {
  if (field.is_leaf()) leaves.push_back(field.column_index);
  for (const auto& child : field.children) collect_leaves(child, leaves);
}

/// Decodes only the wanted columns, a few rows at a time, however large the row groups are.
class ArrowReader final : public RowReader {
 public:
  ArrowReader(const fs::path& path, const WantedFields& wanted)
      : style_(wanted.has_exact_objects ? Style::exact_objects : Style::plain) {
    // Arrow's default allocator keeps freed memory for each thread that has taken a turn at reading.
    arrow::MemoryPool* pool = arrow::system_memory_pool();
    parquet::ReaderProperties reading(pool);
    reading.enable_buffered_stream();
    reading.set_buffer_size(1 << 20);
    reading.set_page_checksum_verification(true);
    parquet::ArrowReaderProperties decoding(/*use_threads=*/false);
    decoding.set_pre_buffer(false);
    decoding.set_batch_size(128);
    parquet::arrow::FileReaderBuilder builder;
    check(builder.Open(checked(arrow::io::ReadableFile::Open(path.string(), pool)), reading));
    file_ = checked(builder.memory_pool(pool)->properties(decoding)->Build());

    const auto& columns = file_->manifest().schema_fields;
    std::vector<std::string> names(columns.size());
    std::ranges::transform(columns, names.begin(), [](const auto& column) { return column.field->name(); });
    const std::vector<bool> is_wanted = wanted.among(names);
    for (size_t i = 0; i < columns.size(); ++i) {
      if (is_wanted[i]) {
        collect_leaves(columns[i], leaves_);
      } else {
        append_json_string(unwanted_, names[i]);
        unwanted_ += ":null,";
      }
    }
  }

  std::optional<Row> next() override {
    while (!batch_ || at_ == batch_->num_rows()) {
      batch_ = group_ ? checked(group_->Next()) : nullptr;
      at_ = 0;
      if (batch_) continue;
      if (groups_started_ == file_->num_row_groups()) return std::nullopt;
      group_ = checked(file_->GetRecordBatchReader({groups_started_++}, leaves_));
    }
    Row row{.content = "{" + unwanted_, .number = ++rows_};
    for (int k = 0; k < batch_->num_columns(); ++k) {
      append_json_string(row.content, batch_->column_name(k));
      row.content += ':';
      append_json(row.content, *batch_->column(k), at_, style_);
      row.content += ',';
    }
    row.content.back() = '}';
    ++at_;
    return row;
  }

 private:
  Style style_;
  std::unique_ptr<parquet::arrow::FileReader> file_;
  std::vector<int> leaves_;
  std::string unwanted_;  ///< the other columns' names, kept for the message about a missing one
  std::unique_ptr<arrow::RecordBatchReader> group_;
  std::shared_ptr<arrow::RecordBatch> batch_;
  int groups_started_ = 0;
  int64_t at_ = 0;
  int64_t rows_ = 0;
};

}  // namespace
}  // namespace trainer

trainer::RowReader* trainer_open_parquet(const trainer::fs::path& path, const trainer::WantedFields& wanted) {
  return new trainer::ArrowReader(path, wanted);
}
