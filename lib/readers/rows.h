#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/files.h"
#include "config/sections.h"
#include "readers/characters.h"

namespace trainer {

/// A row of a data file, or a piece of a long one. Every format with fields is read as JSON.
struct Row {
  enum class Kind {
    record,     ///< `content` is a JSON object
    text,       ///< `content` is text; the document goes on in the next row unless `last`
    ids,        ///< `ids` are tokens; likewise
    remainder,  ///< `content` is a record whose long text has been handed over in pieces; only its syntax matters
  };

  Kind kind = Kind::record;
  std::string content;
  std::vector<int64_t> ids;
  bool last = true;
  int64_t line = 0;    ///< where the row starts, from 1; 0 in a binary file
  int64_t number = 1;  ///< counts the rows of the file, without headers and blank lines
};

/// The most bytes in a record, apart from the text field of a JSON row.
constexpr int64_t largest_row = int64_t{64} << 20;

/// "a.csv:7: row 5", the start of a message about a row.
std::string place_of(const fs::path& path, const Row& row);

/// What the caller will read of each record.
struct WantedFields {
  std::vector<std::string> names;  ///< top-level fields; a reader may give null for the others
  std::string streamed;            ///< the field, if any, that may be handed over as pieces of text when it is long
  std::vector<std::string> without_text;  ///< more fields, which a table gives only if it has no column `streamed`
  /// Whether Parquet's structs are given as JSON would have them: with numbers and booleans rather than their text, and
  /// without the null members that each has for the keys of the others. A message keeps a null content.
  bool has_exact_objects = false;

  std::vector<std::string> all_names() const {
    std::vector<std::string> all = names;
    all.insert(all.end(), without_text.begin(), without_text.end());
    return all;
  }

  /// Which of a table's columns are read.
  std::vector<bool> among(const std::vector<std::string>& columns) const {
    const auto has = [](const std::vector<std::string>& list, std::string_view name) {
      return std::ranges::any_of(list, [&](const std::string& each) { return same_name(each, name); });
    };
    const std::vector<std::string> wanted = has(columns, streamed) ? names : all_names();
    std::vector<bool> flags(columns.size());
    for (size_t i = 0; i < columns.size(); ++i) flags[i] = has(wanted, columns[i]);
    return flags;
  }
};

/// Reads a file once, front to back, in memory that does not grow with it. Bad input is an InputError.
class RowReader {
 public:
  virtual ~RowReader() = default;
  virtual std::optional<Row> next() = 0;
};

/// Whether the file is read as text, which has no fields.
bool is_plain_text(const fs::path& path, const DataConfig& config);

/// The reader for the file's format.
std::unique_ptr<RowReader> open_rows(const fs::path& path, const WantedFields& wanted, const DataConfig& config);

std::unique_ptr<RowReader> open_json(const fs::path& path, const WantedFields& wanted, const DataConfig& config);
std::unique_ptr<RowReader> open_csv(const fs::path& path, const WantedFields& wanted, const DataConfig& config);
std::unique_ptr<RowReader> open_parquet(const fs::path& path, const WantedFields& wanted);
std::unique_ptr<RowReader> open_megatron(File index, File tokens);

/// The files that reading `path` opens: a Megatron data set's .idx and .bin, named by either; else `path` alone.
std::vector<fs::path> files_behind(const fs::path& path);

}  // namespace trainer
