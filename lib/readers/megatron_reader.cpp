#include <array>
#include <cstring>

#include "base/error.h"
#include "base/sizes.h"
#include "readers/array_reader.h"
#include "readers/rows.h"

namespace trainer {
namespace {

constexpr int64_t header_size = 34;
constexpr int64_t piece_size = 1 << 16;

template <class T>
std::vector<int64_t> read_ids(const File& file, int64_t offset, int64_t count) {
  std::vector<T> ids(count);
  file.read(offset, ids.data(), count * int64_t{sizeof(T)});
  return {ids.begin(), ids.end()};
}

struct TokenType {
  char code;
  int64_t size;
  std::vector<int64_t> (*read)(const File&, int64_t, int64_t);
};

constexpr std::array<TokenType, 5> token_types{{{1, 1, read_ids<uint8_t>},
                                                {3, 2, read_ids<int16_t>},
                                                {4, 4, read_ids<int32_t>},
                                                {5, 8, read_ids<int64_t>},
                                                {8, 2, read_ids<uint16_t>}}};

struct Header {
  TokenType type;
  int64_t sequences;
  int64_t boundaries;
};

[[noreturn]] void refuse(const File& index, std::string_view problem) {
  throw InputError("{} is not a usable Megatron index: {}; copy it again, or rerun preprocess_data.py",
                   index.path().string(), problem);
}

Header read_header(const File& index) {
  std::array<char, header_size> bytes{};
  index.read(0, bytes.data(), header_size);
  const auto number = [&](size_t offset) {
    uint64_t value = 0;
    std::memcpy(&value, bytes.data() + offset, sizeof value);
    return value;
  };
  if (std::memcmp(bytes.data(), "MMIDIDX\0\0", 9) != 0) refuse(index, "it does not begin with MMIDIDX");
  if (number(9) != 1) refuse(index, format_text("its version is {} instead of 1", number(9)));
  const auto* type = std::ranges::find(token_types, bytes[17], &TokenType::code);
  if (type == token_types.end()) refuse(index, format_text("its type code {} names no integer type", +bytes[17]));
  const uint64_t room = index.size() - header_size;
  const uint64_t sequences = number(18);
  const uint64_t boundaries = number(26);
  if (sequences > room / 12 || boundaries > (room - sequences * 12) / 8) {
    refuse(index, format_text("it is too short for {} sequences and {} document starts", sequences, boundaries));
  }
  return {*type, static_cast<int64_t>(sequences), static_cast<int64_t>(boundaries)};
}

/// The index gives the size and offset of each sequence, and the sequence with which each document starts.
class MegatronReader final : public RowReader {
 public:
  MegatronReader(File index, File tokens)
      : index_(std::move(index)),
        tokens_(std::move(tokens)),
        header_(read_header(index_)),
        sizes_(index_, header_size, header_.sequences),
        offsets_(index_, header_size + header_.sequences * 4, header_.sequences),
        boundaries_(index_, header_size + header_.sequences * 12, header_.boundaries) {}

  std::optional<Row> next() override {
    if (unread_ == 0) {
      if (sizes_.done()) return std::nullopt;
      start_sequence();
    }
    const int64_t count = std::min(unread_, piece_size);
    Row row{.kind = Row::Kind::ids, .ids = header_.type.read(tokens_, offset_, count), .number = documents_};
    offset_ += count * header_.type.size;
    unread_ -= count;
    row.last = unread_ == 0 && sequences_ == document_end_;
    return row;
  }

 private:
  void start_sequence() {
    if (sequences_ == document_end_) ++documents_;
    while (sequences_ == document_end_) {
      document_end_ = boundaries_.done() ? header_.sequences : boundaries_.next();
      if (document_end_ < sequences_ || document_end_ > header_.sequences) {
        refuse(index_, format_text("a document starts at sequence {}, out of order or past the end", document_end_));
      }
    }
    unread_ = sizes_.next();
    const int64_t offset = offsets_.next();
    if (unread_ < 0 || offset < offset_) {
      refuse(index_, format_text("sequence {} has a negative size or overlaps the one before", sequences_));
    }
    if (offset > token_bytes_ || unread_ * header_.type.size > token_bytes_ - offset) {
      throw InputError("{} is cut short: sequence {} of its index lies past its {} bytes; copy it again",
                       tokens_.path().string(), sequences_, format_count(token_bytes_));
    }
    offset_ = offset;
    ++sequences_;
  }

  File index_;
  File tokens_;
  int64_t token_bytes_ = tokens_.size();
  Header header_;
  ArrayReader<int32_t> sizes_;
  ArrayReader<int64_t> offsets_;
  ArrayReader<int64_t> boundaries_;
  int64_t sequences_ = 0;  ///< started so far, as are the documents
  int64_t documents_ = 0;
  int64_t document_end_ = 0;
  int64_t offset_ = 0;
  int64_t unread_ = 0;  ///< tokens of the current sequence
};

}  // namespace

std::unique_ptr<RowReader> open_megatron(File index, File tokens) {
  return std::make_unique<MegatronReader>(std::move(index), std::move(tokens));
}

}  // namespace trainer
