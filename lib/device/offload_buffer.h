#pragma once

#include <map>
#include <mutex>

#include "base/files.h"
#include "device/device.h"

namespace trainer {

/// Where offloaded tensors rest: pinned host memory, or a file. They have addresses like any other, so that views of
/// them can be taken, but only `get` and `put` reach their values. A new offload buffer holds zeros.
class OffloadBuffer {
 public:
  /// Tensors that different streams write must begin this far apart.
  static constexpr int64_t block = 4096;
  /// The pinned memory through which each stream reaches a file.
  static constexpr int64_t window_bytes = int64_t{4} << 20;

  /// With a `folder`, it is a nameless file there, whose space is claimed now and returns when the process ends,
  /// however it ends. Its reads and writes bypass the page cache.
  OffloadBuffer(Device& device, int64_t bytes, const std::optional<std::string>& folder);

  std::byte* base() const { return base_; }
  int64_t bytes() const { return bytes_; }
  bool holds(const Tensor& tensor) const { return tensor.data >= base_ && tensor.data < base_ + bytes_; }

  // Both queue the copy of a dense tensor.
  void get(Stream& stream, const Tensor& to, const Tensor& offloaded);
  void put(Stream& stream, const Tensor& offloaded, const Tensor& from);

 private:
  template <class Visit>
  void visit_windows(Stream& stream, const Tensor& offloaded, Visit visit);

  Device& device_;
  int64_t bytes_;
  std::byte* base_;
  Buffer memory_;
  std::optional<File> file_;
  std::mutex mutex_;
  std::map<const Stream*, Buffer> windows_;
};

}  // namespace trainer
