#include "weights/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "families/json_config.h"

namespace trainer {
namespace {

static_assert(std::endian::native == std::endian::little, "weight files are read and written without swapping bytes");

constexpr int64_t prefix_bytes = 8;
constexpr int64_t max_header_bytes = int64_t{32} << 20;
const std::string metadata_key = "__metadata__";

/// In the order of DType.
constexpr std::array<std::string_view, 7> type_names{"F32", "BF16", "F16", "F64", "I32", "I16", "U8"};

struct Header {
  JsonConfig entries;
  Range data;  ///< the bytes of the file after the header
};

Header read_header(const File& file) {
  uint64_t length = 0;
  file.read(0, &length, prefix_bytes);
  if (length > max_header_bytes) {
    throw InputError("{} is not a safetensors file, or its header is above the limit of {}", file.path().string(),
                     format_bytes(max_header_bytes));
  }
  std::string text(length, '\0');
  file.read(prefix_bytes, text.data(), std::ssize(text));
  return {JsonConfig(text, "the header of " + file.path().string()), {prefix_bytes + std::ssize(text), file.size()}};
}

/// Returns the tensor, and its bytes counted from the end of the header.
std::pair<StoredTensor, Range> read_entry(const File& file, const Header& header, const std::string& name) {
  const JsonConfig entry = header.entries.section(name);
  const auto type = entry.text("dtype");
  const auto shape = entry.integers("shape");
  const auto offsets = entry.integers("data_offsets");
  if (!type || type->empty() || !shape || !offsets)
    header.entries.refuse(name, "but needs a dtype, a shape and data_offsets");
  if (offsets->size() != 2 || offsets->front() < 0 || offsets->back() < offsets->front()) {
    entry.refuse("data_offsets", "but must be a start and an end");
  }
  check_tensor_limits(file.path(), name, *shape);
  const Range bytes{offsets->front(), offsets->back()};
  if (bytes.end > header.data.size()) {
    throw InputError("{} is cut short: tensor {} lacks its last {}; download or copy the file again",
                     file.path().string(), name, format_bytes(std::min(bytes.size(), bytes.end - header.data.size())));
  }
  StoredTensor tensor{.shape = *shape, .file = file.path(), .offset = header.data.begin + bytes.begin};
  const auto* known = std::ranges::find(type_names, *type);
  if (known == type_names.end()) {
    tensor.foreign_type = *type;
    return {tensor, bytes};
  }
  tensor.type = static_cast<DType>(known - type_names.begin());
  if (tensor.elements() * size_of(tensor.type) != bytes.size()) {
    entry.refuse("shape", format_text("which does not match its {} bytes of {}", bytes.size(), *type));
  }
  return {tensor, bytes};
}

InputError damaged(const File& file, const SettingError& error) {
  return InputError("{} is damaged: {}", file.path().string(), error.what());
}

}  // namespace

int64_t TensorDeclaration::bytes() const {
  return std::accumulate(shape.begin(), shape.end(), size_of(type), std::multiplies());
}

SafetensorsLayout lay_out_safetensors(std::span<const TensorDeclaration> tensors, const SafetensorsMetadata& metadata) {
  JsonConfig entries;
  JsonConfig notes;
  for (const auto& [key, value] : metadata) notes.set(key, value);
  notes.set("format", "pt");
  entries.set(metadata_key, notes);

  SafetensorsLayout layout;
  layout.offsets.resize(tensors.size());
  // The format allows no gaps, so only putting wider types first aligns every tensor.
  for (const int64_t width : {8, 4, 2, 1}) {
    for (size_t i = 0; i < tensors.size(); ++i) {
      const TensorDeclaration& tensor = tensors[i];
      if (size_of(tensor.type) != width) continue;
      ensure(!entries.has(tensor.name), "the tensors of a file have different names");
      layout.offsets[i] = layout.bytes;
      layout.bytes += tensor.bytes();
      JsonConfig entry;
      entry.set("dtype", std::string(type_names.at(static_cast<size_t>(tensor.type))));
      entry.set("shape", tensor.shape);
      entry.set("data_offsets", std::vector{layout.offsets[i], layout.bytes});
      entries.set(tensor.name, entry);
    }
  }
  std::string text = entries.dump_compact();
  text.resize(round_up(std::ssize(text), prefix_bytes), ' ');
  const auto length = std::bit_cast<std::array<char, prefix_bytes>>(uint64_t{text.size()});
  layout.header = std::string(length.begin(), length.end()) + text;
  for (int64_t& offset : layout.offsets) offset += std::ssize(layout.header);
  layout.bytes += std::ssize(layout.header);
  return layout;
}

SafetensorsShards shard_safetensors(std::span<const TensorDeclaration> tensors, int64_t max_bytes,
                                    const SafetensorsMetadata& metadata) {
  std::vector<SafetensorsShard> shards(1);
  int64_t filled = 0;
  int64_t total = 0;
  for (int64_t i = 0; i < std::ssize(tensors); ++i) {
    if (i > 0 && filled + tensors[i].bytes() > max_bytes) {
      shards.push_back({.tensors = {i, i}});
      filled = 0;
    }
    ++shards.back().tensors.end;
    filled += tensors[i].bytes();
    total += tensors[i].bytes();
  }
  JsonConfig weight_map;
  for (size_t i = 0; i < shards.size(); ++i) {
    SafetensorsShard& shard = shards[i];
    const auto held = tensors.subspan(shard.tensors.begin, shard.tensors.size());
    shard.file_name = shards.size() == 1 ? "model.safetensors"
                                         : format_text("model-{:05}-of-{:05}.safetensors", i + 1, shards.size());
    shard.layout = lay_out_safetensors(held, metadata);
    for (const TensorDeclaration& tensor : held) weight_map.set(tensor.name, shard.file_name);
  }
  if (shards.size() == 1) return {shards, ""};
  JsonConfig sizes;
  sizes.set("total_size", total);
  JsonConfig index;
  index.set("metadata", sizes);
  index.set("weight_map", weight_map);
  return {shards, index.dump()};
}

StoredTensors list_safetensors(const File& file) try {
  const Header header = read_header(file);
  StoredTensors tensors;
  std::multimap<int64_t, std::pair<int64_t, std::string>> by_start;
  for (const std::string& name : header.entries.keys()) {
    if (name == metadata_key) continue;
    auto [tensor, bytes] = read_entry(file, header, name);
    tensors.emplace(name, std::move(tensor));
    if (!bytes.empty()) by_start.emplace(bytes.begin, std::pair(bytes.end, name));
  }
  int64_t taken = 0;
  for (const auto& [start, rest] : by_start) {
    if (start < taken) throw SettingError(rest.second, "overlaps another tensor");
    taken = rest.first;
  }
  return tensors;
} catch (const SettingError& error) {
  throw damaged(file, error);
}

SafetensorsMetadata read_safetensors_metadata(const fs::path& path) {
  const File file(path, File::Mode::read);
  try {
    const JsonConfig notes = read_header(file).entries.section(metadata_key);
    SafetensorsMetadata metadata;
    for (const std::string& key : notes.keys()) metadata[key] = notes.text(key).value_or("");
    return metadata;
  } catch (const SettingError& error) {
    throw damaged(file, error);
  }
}

}  // namespace trainer
