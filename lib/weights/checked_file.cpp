#include "weights/checked_file.h"

#include <fcntl.h>
#include <xxhash.h>

#include <cstring>

#include "base/sizes.h"

namespace trainer {
namespace {

constexpr int64_t block_bytes = Checksums::block_bytes;

std::string spelled(XXH64_hash_t hash) { return format_text("{:016x}", hash); }

}  // namespace

std::string checksum(std::string_view bytes) { return spelled(XXH3_64bits(bytes.data(), bytes.size())); }

CheckedWriter::CheckedWriter(const fs::path& path)
    : file_(path, File::Mode::create), block_(static_cast<char*>(std::aligned_alloc(4096, block_bytes)), std::free) {
  if (!block_) throw std::bad_alloc();
  file_.bypass_page_cache();
}

std::span<char> CheckedWriter::room() const {
  return std::span(block_.get(), block_bytes).subspan(sums_.bytes % block_bytes);
}

void CheckedWriter::advance(int64_t bytes) {
  sums_.bytes += bytes;
  if (sums_.bytes % block_bytes == 0) end_block();
}

void CheckedWriter::append(std::string_view bytes) {
  while (!bytes.empty()) {
    const size_t count = bytes.copy(room().data(), room().size());
    bytes.remove_prefix(count);
    advance(static_cast<int64_t>(count));
  }
}

void CheckedWriter::end_block() {
  const int64_t start = std::ssize(sums_.blocks) * block_bytes;
  const std::string_view block(block_.get(), sums_.bytes - start);
  sums_.blocks.push_back(checksum(block));
  file_.write(start, block.data(), std::ssize(block));
}

Checksums CheckedWriter::finish() {
  fcntl(file_.descriptor(), F_SETFL, 0);  // The last block may have any length.
  if (sums_.bytes % block_bytes != 0) end_block();
  file_.sync();
  return sums_;
}

void CheckedFile::check_size() const {
  if (!fs::exists(path)) throw DamageError("{} is missing", path.string());
  if (const auto size = static_cast<int64_t>(fs::file_size(path)); size != sums.bytes) {
    throw DamageError("{} has {} bytes instead of {}", path.string(), format_count(size), format_count(sums.bytes));
  }
}

void CheckedReader::load(const CheckedFile& file, int64_t block) {
  if (file_ == &file && block_ == block) return;
  file_ = nullptr;
  const int64_t start = block * block_bytes;
  bytes_.resize(std::min(block_bytes, file.sums.bytes - start));
  File(file.path, File::Mode::read).read(start, bytes_.data(), std::ssize(bytes_));
  if (block >= std::ssize(file.sums.blocks) || checksum(bytes_) != file.sums.blocks[block]) {
    throw DamageError("{} fails its checksum in bytes {} to {}", file.path.string(), format_count(start),
                      format_count(start + std::ssize(bytes_)));
  }
  file_ = &file;
  block_ = block;
}

void CheckedReader::read(const CheckedFile& file, int64_t offset, void* out, int64_t bytes) {
  if (offset + bytes > file.sums.bytes) throw DamageError("{} is cut short", file.path.string());
  for (int64_t done = 0, count = 0; done < bytes; done += count) {
    load(file, (offset + done) / block_bytes);
    const int64_t skip = (offset + done) % block_bytes;
    count = std::min(bytes - done, block_bytes - skip);
    std::memcpy(static_cast<char*>(out) + done, &bytes_[skip], count);
  }
}

void CheckedReader::verify(const CheckedFile& file, int64_t bytes) {
  for (int64_t block = 0; block * block_bytes < std::min(bytes, file.sums.bytes); ++block) load(file, block);
}

}  // namespace trainer
