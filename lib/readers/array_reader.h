#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "base/files.h"

namespace trainer {

/// Reads `count` values that lie one after another in a file, a buffer at a time. The file must outlive it.
template <class T>
class ArrayReader {
 public:
  ArrayReader(const File& file, int64_t offset, int64_t count) : file_(&file), offset_(offset), unread_(count) {}

  bool done() const { return unread_ == 0 && at_ == buffer_.size(); }

  /// Requires `!done()`.
  T next() {
    if (at_ == buffer_.size()) {
      buffer_.resize(std::min<int64_t>(unread_, 8192));
      const int64_t bytes = std::ssize(buffer_) * int64_t{sizeof(T)};
      file_->read(offset_, buffer_.data(), bytes);
      offset_ += bytes;
      unread_ -= std::ssize(buffer_);
      at_ = 0;
    }
    return buffer_[at_++];
  }

 private:
  const File* file_;
  int64_t offset_;
  int64_t unread_;
  std::vector<T> buffer_;
  size_t at_ = 0;
};

}  // namespace trainer
