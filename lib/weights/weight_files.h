#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "weights/stored_tensor.h"

namespace trainer {

/// The tensors of one model or adapter, in safetensors or torch.save files. Only their places are held in memory;
/// nothing is mapped. Any number of threads may read at once. Whatever is wrong with a file is an InputError.
class WeightFiles {
 public:
  /// Opens the first that is present of model.safetensors, its index, pytorch_model.bin, its index,
  /// adapter_model.safetensors and adapter_model.bin.
  static WeightFiles open_folder(const fs::path& folder);
  /// The files may not share a tensor's name.
  static WeightFiles open_files(std::span<const fs::path> paths);

  /// In sorted order.
  std::vector<std::string> names() const;

  /// Null if there is no such tensor.
  const StoredTensor* find(std::string_view name) const;

  /// The first of `names` that is present. An InputError if none is, or if its shape is not `shape`.
  const std::string& require(std::span<const std::string> names, std::span<const int64_t> shape) const;

  /// Reads `elements` of the row-major flattened tensor into host memory. Floating-point types convert to each other;
  /// integers are read only as what they are.
  void read(std::string_view name, Range elements, DType as, void* out) const;

  /// Verifies part `share` of the checksums that the files hold, out of `shares`. Only torch.save writes any.
  void verify(int share, int shares) const;

  /// Whether any of the open files has been written, renamed or replaced since it was opened.
  bool were_touched() const;

  /// The file, index or folder that errors name.
  const fs::path& origin() const { return origin_; }

 private:
  static WeightFiles open_index(const fs::path& index);
  const StoredTensor& at(std::string_view name) const;

  fs::path origin_;
  std::map<fs::path, File> files_;
  std::map<fs::path, std::string> stamps_;  ///< each file's size and times, when it was opened
  StoredTensors tensors_;
};

}  // namespace trainer
