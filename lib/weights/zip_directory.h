#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/files.h"
#include "base/sizes.h"

namespace trainer {

/// Where the members of an uncompressed ZIP or ZIP64 archive lie. ZIP libraries hide these offsets behind a stream with
/// one position, and tensors are read in slices by many threads. Errors are FormatErrors.
class ZipDirectory {
 public:
  /// `file` must outlive this object.
  explicit ZipDirectory(const File& file);

  /// The name of the archive's first member.
  const std::string& first() const { return first_; }
  bool contains(const std::string& name) const { return members_.contains(name); }

  /// The bytes of the file that hold a member's content.
  Range find(const std::string& name) const;

  /// The content of a member of at most `limit` bytes.
  std::string read(const std::string& name, int64_t limit) const;

  /// Each member's name and CRC-32.
  std::vector<std::pair<std::string, uint32_t>> checksums() const;

 private:
  struct Member {
    uint64_t header_offset = 0;
    uint64_t bytes = 0;
    uint32_t crc = 0;
    bool plain = true;  ///< neither compressed nor encrypted
  };

  std::string read_bytes(uint64_t offset, uint64_t count) const;
  std::string read_directory() const;

  const File& file_;
  uint64_t size_;
  std::string first_;
  std::map<std::string, Member> members_;
};

}  // namespace trainer
