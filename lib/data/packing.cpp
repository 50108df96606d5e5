#include "data/packing.h"

#include <algorithm>

#include "token_cache/digest.h"

namespace trainer {

struct Packed::Start {
  int64_t piece = 0;
  int64_t tokens = 0;  ///< in the sequences before
};

namespace {

/// Appends tokens that attend to each other and to nothing before them.
void append_segment(Sequence& sequence, const TokenStore& store, const std::vector<Range>& ranges) {
  const size_t start = sequence.tokens.size();
  sequence.starts.push_back(static_cast<int32_t>(start));
  for (const Range range : ranges) {
    const std::vector<int32_t> tokens = store.tokens(range);
    const std::vector<uint8_t> ignored = store.ignored(range);
    for (size_t i = 0; i < tokens.size(); ++i) {
      if (sequence.tokens.size() > start) sequence.targets.push_back(ignored[i] != 0 ? -1 : tokens[i]);
      sequence.tokens.push_back(tokens[i]);
    }
  }
  sequence.targets.push_back(-1);
}

}  // namespace

Packed::Packed(TokenStore store, Form form, int64_t length, const RowSplit& rows)
    : store_(std::move(store)),
      form_(form),
      length_(length),
      rows_(rows),
      joined_tokens_(store_.summary().tokens),
      size_(ceil_div(joined_tokens_, length)) {
  if (form == Form::concat) return;
  constexpr std::array names{"concat", "next-fit", "records", "single", "best-fit"};
  const std::string name = format_text("{}-{}{}", names.at(static_cast<size_t>(form)), length, rows.name());
  pieces_ = store_.derived(name + ".pieces", [store = store_, form, length, rows](CacheFileWriter& to) {
    write_pieces(to, store, form, length, rows);
  });
  const Remarks& remarks = store_.summary().remarks;
  const int64_t blanks = form == Form::records ? remarks[Remark::unanswered] + remarks[Remark::long_prompt] : 0;
  starts_ = store_.derived(name + ".starts",
                           [pieces = *pieces_, blanks](CacheFileWriter& to) { write_starts(to, pieces, blanks); });
  size_ = starts_->count<Start>() - 1;
}

Packed::Packed(TokenStore store, DocumentSplit split, Side side, int64_t length)
    : store_(std::move(store)),
      form_(Form::concat),
      length_(length),
      split_(std::move(split)),
      side_(side),
      joined_tokens_(split_->tokens(side)),
      size_(ceil_div(joined_tokens_, length)) {}

void Packed::write_starts(CacheFileWriter& starts, const CacheFile& pieces, int64_t blanks) {
  static_assert(sizeof(Truncation) < sizeof(DocumentPiece));
  constexpr int64_t at_once = 1 << 14;
  const int64_t count = pieces.count<DocumentPiece>();
  Start next;
  while (next.piece < count) {
    for (const DocumentPiece& piece : pieces.read<DocumentPiece>({next.piece, std::min(next.piece + at_once, count)})) {
      if (piece.opens_sequence != 0) starts.append_one(next);
      next = {next.piece + 1, next.tokens + piece.tokens.size()};
    }
  }
  for (int64_t i = 0; i <= blanks; ++i) starts.append_one(next);
}

Truncation Packed::truncation() const {
  if (!pieces_) return {};
  const int64_t end = pieces_->count<int64_t>();
  const auto numbers = pieces_->read<int64_t>({end - int64_t{sizeof(Truncation) / sizeof(int64_t)}, end});
  return {numbers[0], numbers[1], numbers[2]};
}

Packed::Start Packed::start_of(int64_t index) const {
  return starts_ ? starts_->at<Start>(index) : Start{.tokens = std::min(index * length_, joined_tokens_)};
}

std::vector<DocumentPiece> Packed::pieces_of(int64_t index) const {
  return pieces_->read<DocumentPiece>({start_of(index).piece, start_of(index + 1).piece});
}

Sequence Packed::sequence(int64_t index) const {
  const Range tokens{start_of(index).tokens, start_of(index + 1).tokens};
  if (tokens.empty()) return {{0}, {-1}, {0}};
  Sequence sequence;
  if (!pieces_) {
    append_segment(sequence, store_, split_ ? split_->locate(side_, tokens) : std::vector{tokens});
    return sequence;
  }
  for (const DocumentPiece& piece : pieces_of(index)) append_segment(sequence, store_, {piece.tokens});
  return sequence;
}

int64_t Packed::tokens(Range sequences) const {
  return start_of(sequences.end).tokens - start_of(sequences.begin).tokens;
}

std::vector<int64_t> Packed::documents(int64_t index) const {
  std::vector<int64_t> documents;
  for (const DocumentPiece& piece : pieces_of(index)) documents.push_back(piece.document);
  return documents;
}

std::string Packed::fingerprint() const {
  Digest digest;
  digest.add_run<char>(store_.summary().fingerprint).add(length_).add(static_cast<int64_t>(form_));
  if (split_) digest.add(split_->name()).add(static_cast<int64_t>(side_));
  if (rows_.held_out > 0) digest.add(rows_.name());
  return digest.hex();
}

}  // namespace trainer
