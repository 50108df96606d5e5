#include "weights/weight_files.h"

#include <sys/stat.h>

#include <algorithm>
#include <set>

#include "families/json_config.h"
#include "weights/safetensors.h"
#include "weights/torch_archive.h"
#include "weights/zip_checksums.h"

namespace trainer {
namespace {

StoredTensors list_tensors(const File& file) {
  std::string head(32, '\0');
  head.resize(file.read_some(0, head.data(), std::ssize(head)));
  // First, because the length that starts a safetensors file can look like either of PyTorch's signatures.
  if (head.size() > 8 && head[7] == '\0' && head[8] == '{') return list_safetensors(file);
  if (head.starts_with("PK\3\4") || head.starts_with('\x80')) return list_torch_archive(file);
  if (head.starts_with("version https://git-lfs")) {
    throw InputError("{} is a Git LFS pointer, not the weights; run `git lfs pull` in its folder",
                     file.path().string());
  }
  throw InputError("{} ({}) is neither a safetensors file nor one that torch.save wrote; download or copy it again",
                   file.path().string(), format_bytes(file.size()));
}

/// The check is on the name alone: the files of the hub's cache are links to another folder.
bool stays_in_folder(const fs::path& name) {
  return name.is_relative() && name.has_filename() && name.native().find('\0') == std::string::npos &&
         std::ranges::find(name, fs::path("..")) == name.end();
}

/// The shard of each tensor.
std::map<std::string, fs::path> read_index(const fs::path& index) {
  const std::string text = read_text(index, int64_t{32} << 20);
  try {
    const JsonConfig whole(text, index.string());
    if (!whole.is_on("weight_map")) whole.refuse("weight_map", "but must name each tensor's file");
    const JsonConfig weight_map = whole.section("weight_map");
    std::map<std::string, fs::path> shards;
    for (const std::string& name : weight_map.keys()) {
      const fs::path shard = weight_map.text(name).value_or("");
      if (!stays_in_folder(shard)) weight_map.refuse(name, "but must name a file within the index's folder");
      shards[name] = index.parent_path() / shard;
    }
    return shards;
  } catch (const SettingError& error) {
    throw InputError("{}: {}", index.string(), error.what());
  }
}

std::string stamp_of(const File& file) {
  struct stat status{};
  if (::fstat(file.descriptor(), &status) != 0) return "gone";
  return format_text("{} {}.{} {}.{}", status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec,
                     status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
}

bool is_floating(DType type) {
  return type == DType::fp32 || type == DType::bf16 || type == DType::fp16 || type == DType::fp64;
}

}  // namespace

WeightFiles WeightFiles::open_folder(const fs::path& folder) {
  const std::vector<std::string> candidates{"model.safetensors",         SafetensorsShards::index_file_name,
                                            "pytorch_model.bin",         "pytorch_model.bin.index.json",
                                            "adapter_model.safetensors", "adapter_model.bin"};
  for (const std::string& name : candidates) {
    const fs::path path = folder / name;
    std::error_code error;
    if (fs::symlink_status(path, error).type() == fs::file_type::not_found) continue;
    return name.ends_with(".json") ? open_index(path) : open_files({&path, 1});
  }
  throw InputError("{} holds no weights: it needs {}", folder.string(), list_of(candidates));
}

WeightFiles WeightFiles::open_index(const fs::path& index) {
  const std::map<std::string, fs::path> shard_of = read_index(index);
  std::set<fs::path> shards;
  for (const auto& [name, shard] : shard_of) {
    std::error_code error;
    if (shards.insert(shard).second && !fs::exists(shard, error)) {
      throw InputError("{} is missing, though {} lists it for tensor {}; download or copy it", shard.string(),
                       index.filename().string(), name);
    }
  }
  WeightFiles files = open_files(std::vector(shards.begin(), shards.end()));
  files.origin_ = index;
  for (const auto& [name, shard] : shard_of) {
    if (files.find(name) == nullptr) {
      throw InputError("{} lacks tensor {}, which {} places there", shard.string(), name, index.filename().string());
    }
  }
  return files;
}

WeightFiles WeightFiles::open_files(std::span<const fs::path> paths) {
  WeightFiles files;
  if (!paths.empty()) files.origin_ = paths.size() == 1 ? paths.front() : paths.front().parent_path();
  for (const fs::path& path : paths) {
    std::error_code error;
    // Opening a pipe would wait for ever.
    if (fs::is_other(path, error)) throw InputError("cannot read {}: it is not a regular file", path.string());
    File file(path, File::Mode::read);
    files.stamps_[path] = stamp_of(file);
    StoredTensors tensors = list_tensors(file);
    files.tensors_.merge(tensors);
    if (!tensors.empty()) {
      const std::string& name = tensors.begin()->first;
      throw InputError("tensor {} is in both {} and {}", name, files.at(name).file.string(), path.string());
    }
    files.files_.emplace(path, std::move(file));
  }
  return files;
}

std::vector<std::string> WeightFiles::names() const {
  std::vector<std::string> names;
  names.reserve(tensors_.size());
  for (const auto& entry : tensors_) names.push_back(entry.first);
  return names;
}

const StoredTensor* WeightFiles::find(std::string_view name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second;
}

void WeightFiles::verify(int share, int shares) const {
  for (const auto& [path, file] : files_) verify_zip_checksums(file, share, shares);
}

bool WeightFiles::were_touched() const {
  return std::ranges::any_of(files_, [&](const auto& open) { return stamp_of(open.second) != stamps_.at(open.first); });
}

const StoredTensor& WeightFiles::at(std::string_view name) const {
  if (const StoredTensor* tensor = find(name)) return *tensor;
  throw InputError("{} lacks tensor {}; the nearest name in it is \"{}\"", origin_.string(), name,
                   nearest(name, names()));
}

const std::string& WeightFiles::require(std::span<const std::string> names, std::span<const int64_t> shape) const {
  ensure(!names.empty(), "a tensor has a name");
  const auto present = std::ranges::find_if(names, [&](const std::string& name) { return find(name) != nullptr; });
  const std::string& name = present == names.end() ? names.front() : *present;
  const StoredTensor& tensor = at(name);
  if (!std::ranges::equal(tensor.shape, shape)) {
    throw InputError("{}: tensor {} has the shape {}, but the model's config calls for {}", tensor.file.string(), name,
                     format_shape(tensor.shape), format_shape(shape));
  }
  return tensors_.find(name)->first;
}

void WeightFiles::read(std::string_view name, Range elements, DType as, void* out) const {
  const StoredTensor& tensor = at(name);
  const bool foreign = !tensor.foreign_type.empty();
  if (foreign || (tensor.type != as && !(is_floating(tensor.type) && is_floating(as)))) {
    throw InputError("{}: tensor {} holds {:.40}, which cannot be read as {}", tensor.file.string(), name,
                     foreign ? std::string_view(tensor.foreign_type) : name_of(tensor.type), name_of(as));
  }
  read_elements(files_.at(tensor.file), tensor, elements, as, out);
}

}  // namespace trainer
