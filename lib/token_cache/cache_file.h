#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "base/files.h"
#include "base/sizes.h"

/// The files of the token cache. Each block of 4 KiB ends in a checksum of its content, its place and the file's name,
/// so a read checks what it reads and no more.
namespace trainer {

/// Writes one, front to back.
class CacheFileWriter {
 public:
  /// `name` is what the file will be called when it is read.
  CacheFileWriter(const fs::path& path, std::string_view name);

  template <class T>
  void append(std::span<const T> values) {
    append_bytes({reinterpret_cast<const char*>(values.data()), values.size_bytes()});
  }
  template <class T>
  void append_one(const T& value) {
    append<T>({&value, 1});
  }

  /// The bytes that have been appended.
  int64_t size() const { return size_; }

  /// Ends and syncs the file.
  void finish();

 private:
  void append_bytes(std::string_view bytes);
  void seal_block(bool is_last);
  void flush();

  File file_;
  uint64_t seed_;
  std::string pending_;
  int64_t size_ = 0;
  int64_t written_ = 0;
};

/// Reads one, and has it made again when it turns out missing or damaged. Copies are cheap, and threads may share one.
class CacheFile {
 public:
  /// `make` puts a whole file with the same content at `path`.
  CacheFile(fs::path path, std::function<void()> make);

  /// A file that `write` fills when it is first needed.
  static CacheFile derived(const fs::path& path, std::function<void(CacheFileWriter&)> write);

  /// Reads all of the file.
  static bool is_whole(const fs::path& path);

  template <class T>
  int64_t count() const {
    return size() / int64_t{sizeof(T)};
  }
  template <class T>
  std::vector<T> read(Range range) const {
    std::vector<T> values(range.size());
    read_bytes({range.begin * int64_t{sizeof(T)}, range.end * int64_t{sizeof(T)}}, values.data());
    return values;
  }
  template <class T>
  T at(int64_t index) const {
    return read<T>({index, index + 1}).front();
  }

  /// Checks every block now.
  void verify() const;

 private:
  struct State;
  int64_t size() const;
  void read_bytes(Range bytes, void* data) const;

  std::shared_ptr<State> state_;
};

}  // namespace trainer
