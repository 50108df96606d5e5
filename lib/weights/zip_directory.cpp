#include "weights/zip_directory.h"

#include "weights/byte_cursor.h"

namespace trainer {
namespace {

// Sizes and fields are those of PKWARE's APPNOTE, section 4.3.
constexpr uint64_t end_record_bytes = 22;
constexpr uint64_t locator_bytes = 20;
constexpr uint64_t end_record_64_bytes = 56;
constexpr uint64_t local_header_bytes = 30;
constexpr uint64_t max_directory_bytes = uint64_t{32} << 20;

ByteCursor cursor_on(std::string_view bytes) { return {bytes, "ZIP directory"}; }

void take_signature(ByteCursor& cursor, std::string_view signature) {
  if (cursor.take(4) != signature) throw FormatError("is damaged: a ZIP record is not where the directory says");
}

/// Replaces each of `fields` that overflowed 32 bits with its value from the ZIP64 extra field.
void widen(std::string_view extras, std::initializer_list<uint64_t*> fields) {
  for (ByteCursor cursor = cursor_on(extras); cursor.rest().size() >= 4;) {
    const auto tag = cursor.take<uint16_t>();
    ByteCursor extra = cursor_on(cursor.take(cursor.take<uint16_t>()));
    if (tag != 1) continue;
    for (uint64_t* field : fields) {
      if (*field == UINT32_MAX) *field = extra.take<uint64_t>();
    }
    return;
  }
}

}  // namespace

ZipDirectory::ZipDirectory(const File& file) : file_(file), size_(file.size()) {
  const std::string directory = read_directory();
  for (ByteCursor cursor = cursor_on(directory); !cursor.rest().empty();) {
    take_signature(cursor, "PK\1\2");
    cursor.take(4);  // versions
    const auto flags = cursor.take<uint16_t>();
    const auto method = cursor.take<uint16_t>();
    cursor.take(4);  // time
    const auto crc = cursor.take<uint32_t>();
    uint64_t stored_bytes = cursor.take<uint32_t>();
    Member member{.bytes = cursor.take<uint32_t>(), .crc = crc, .plain = method == 0 && (flags & 1) == 0};
    const auto name_bytes = cursor.take<uint16_t>();
    const auto extra_bytes = cursor.take<uint16_t>();
    const auto comment_bytes = cursor.take<uint16_t>();
    cursor.take(8);  // disk, attributes
    member.header_offset = cursor.take<uint32_t>();
    const std::string name(cursor.take(name_bytes));
    widen(cursor.take(extra_bytes), {&member.bytes, &stored_bytes, &member.header_offset});
    cursor.take(comment_bytes);
    if (members_.empty()) first_ = name;
    members_[name] = member;
  }
}

std::string ZipDirectory::read_bytes(uint64_t offset, uint64_t count) const {
  if (offset > size_ || count > size_ - offset) throw FormatError("is damaged: a ZIP record lies beyond its end");
  std::string bytes(count, '\0');
  file_.read(offset, bytes.data(), count);
  return bytes;
}

std::string ZipDirectory::read_directory() const {
  const uint64_t tail_bytes = std::min(size_, locator_bytes + end_record_bytes + UINT16_MAX);
  const std::string tail_text = read_bytes(size_ - tail_bytes, tail_bytes);
  const std::string_view tail = tail_text;
  const size_t end_at = tail.rfind("PK\5\6");
  if (end_at == std::string_view::npos) {
    throw FormatError("is cut short: its ZIP directory is missing; download or copy the file again");
  }
  ByteCursor end = cursor_on(tail.substr(end_at));
  end.take(12);  // signature, disks, counts
  uint64_t bytes = end.take<uint32_t>();
  uint64_t offset = end.take<uint32_t>();
  if (end_at >= locator_bytes && tail.substr(end_at - locator_bytes).starts_with("PK\6\7")) {
    ByteCursor locator = cursor_on(tail.substr(end_at - locator_bytes));
    locator.take(8);  // signature, disk
    const std::string record = read_bytes(locator.take<uint64_t>(), end_record_64_bytes);
    ByteCursor end_64 = cursor_on(record);
    take_signature(end_64, "PK\6\6");
    end_64.take(36);  // size, versions, disks, counts
    bytes = end_64.take<uint64_t>();
    offset = end_64.take<uint64_t>();
  }
  if (bytes > max_directory_bytes) {
    throw FormatError("is damaged, or its ZIP directory is above the limit of {}", format_bytes(max_directory_bytes));
  }
  return read_bytes(offset, bytes);
}

Range ZipDirectory::find(const std::string& name) const {
  const auto found = members_.find(name);
  if (found == members_.end()) throw FormatError("lacks the member {:.200}", name);
  const Member& member = found->second;
  if (!member.plain) throw FormatError("has compressed members, which torch.save never writes; load and save it again");
  const std::string header = read_bytes(member.header_offset, local_header_bytes);
  ByteCursor cursor = cursor_on(header);
  take_signature(cursor, "PK\3\4");
  cursor.take(22);  // what the directory repeats
  const auto name_bytes = cursor.take<uint16_t>();
  const uint64_t start = member.header_offset + local_header_bytes + name_bytes + cursor.take<uint16_t>();
  if (start > size_ || member.bytes > size_ - start) throw FormatError("is cut short within the member {:.200}", name);
  return {static_cast<int64_t>(start), static_cast<int64_t>(start + member.bytes)};
}

std::string ZipDirectory::read(const std::string& name, int64_t limit) const {
  const Range bytes = find(name);
  if (bytes.size() > limit) throw FormatError("has a member {:.200} above the limit of {}", name, format_bytes(limit));
  return read_bytes(bytes.begin, bytes.size());
}

std::vector<std::pair<std::string, uint32_t>> ZipDirectory::checksums() const {
  std::vector<std::pair<std::string, uint32_t>> sums;
  sums.reserve(members_.size());
  for (const auto& [name, member] : members_) sums.emplace_back(name, member.crc);
  return sums;
}

}  // namespace trainer
