#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace trainer {

namespace fs = std::filesystem;

/// An open file. Reads and writes name their offset, so threads may share one. Every error names the path.
class File {
 public:
  enum class Mode {
    read,    ///< failing to open is an InputError
    write,   ///< made if missing, never truncated, so that several ranks can fill one file
    create,  ///< made empty
  };

  File(fs::path path, Mode mode);
  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  ~File();

  const fs::path& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  int64_t size() const;

  /// Reads up to `bytes` bytes, fewer only at the end of the file, and returns how many.
  int64_t read_some(int64_t offset, void* data, int64_t bytes) const;
  /// Reads exactly `bytes` bytes. A file that ends before them is an InputError.
  void read(int64_t offset, void* data, int64_t bytes) const;
  void write(int64_t offset, const void* data, int64_t bytes) const;
  void sync() const;
  /// From now on, accesses must be in whole, aligned blocks. A file system that refuses this works as before.
  void bypass_page_cache() const;

 private:
  fs::path path_;
  int descriptor_;
};

/// A whole text file without its UTF-8 byte order mark. A file above `limit` bytes is an InputError.
std::string read_text(const fs::path& path, int64_t limit = int64_t{256} << 20);

/// A name beside `path` that no other thread, process or host uses, to be renamed to `path` once it is whole.
fs::path temporary_beside(const fs::path& path);
/// Whether `temporary_beside` could have made this name.
bool is_temporary(const fs::path& path);

/// Renames a finished, synced file or folder into place, and makes the rename durable.
void publish(const fs::path& temporary, const fs::path& path);

/// Gives `to` the mode, the group and the access lists of `from`, if that exists.
void copy_access(const fs::path& from, const fs::path& to);

/// Readers see the old content or the new, never a part. A file that is replaced keeps its mode.
void write_atomically(const fs::path& path, std::string_view content);

/// Replaces a leading "~/" with the home folder.
fs::path expand_home(const std::string& path);

}  // namespace trainer
