#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/files.h"

/// Files with a checksum for each block, so that any part can be read and verified without the rest.
namespace trainer {

/// A checkpoint's file is missing, or is not what was written. Failing to read one is another error.
class DamageError : public InputError {
 public:
  using InputError::InputError;
};

/// XXH3's 64 bits, as 16 hexadecimal digits.
std::string checksum(std::string_view bytes);

struct Checksums {
  static constexpr int64_t block_bytes = int64_t{4} << 20;

  int64_t bytes = 0;
  std::vector<std::string> blocks;
};

/// Writes a new file from start to end, past the page cache: filling that would cost more time than all else here.
class CheckedWriter {
 public:
  explicit CheckedWriter(const fs::path& path);

  void append(std::string_view bytes);
  /// For filling in place: the room after what was appended so far, and how much of it was used.
  std::span<char> room() const;
  void advance(int64_t bytes);
  /// Syncs the file.
  Checksums finish();

 private:
  void end_block();

  File file_;
  Checksums sums_;
  std::unique_ptr<char, void (*)(void*)> block_;
};

struct CheckedFile {
  fs::path path;
  Checksums sums;

  /// A DamageError if it is missing or has another size.
  void check_size() const;
};

/// Reads through the last block that it verified. For one thread; the files outlive it.
class CheckedReader {
 public:
  void read(const CheckedFile& file, int64_t offset, void* out, int64_t bytes);
  /// Verifies the blocks that hold the first `bytes` bytes.
  void verify(const CheckedFile& file, int64_t bytes);

 private:
  void load(const CheckedFile& file, int64_t block);

  const CheckedFile* file_ = nullptr;
  int64_t block_ = 0;
  std::string bytes_;
};

}  // namespace trainer
