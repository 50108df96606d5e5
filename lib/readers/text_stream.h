#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "base/files.h"
#include "config/sections.h"

namespace trainer {

/// The extension that tells a file's format, in lower case and under any compression: ".jsonl" for "a.JSONL.gz".
std::string format_extension(const fs::path& path);

class ByteSource;

/// Reads a UTF-8 file once, front to back, decompressing .gz and .zst. The byte order mark is dropped and every line
/// end becomes "\n". Bytes that are not UTF-8 are an InputError that names the line, and so is a NUL unless
/// data.format vouches for the file.
class TextStream {
 public:
  TextStream(const fs::path& path, const DataConfig& config);
  ~TextStream();

  const fs::path& path() const { return path_; }

  /// The whole characters that come next, valid until the next call. Empty only at the end of the file.
  std::string_view peek() {
    if (rest_.empty()) refill();
    return rest_;
  }

  /// Moves past the first `bytes` bytes of `peek()`.
  void skip(size_t bytes);

  /// The line that `peek()` starts on, from 1.
  int64_t line() const { return line_; }

 private:
  void refill();
  void unify_line_ends();
  void check_encoding() const;
  void refuse_nul() const;

  fs::path path_;
  std::unique_ptr<ByteSource> source_;
  bool allows_nul_;
  std::string buffer_;
  std::string held_;  ///< the end of the last read, where it may be half a character or half a line end
  std::string_view rest_;
  int64_t line_ = 1;
  bool started_ = false;
};

}  // namespace trainer
