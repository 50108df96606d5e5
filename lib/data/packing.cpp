#include "data/packing.h"

#include <algorithm>

#include "token_cache/digest.h"

namespace trainer {

struct Packed::Start {
  int64_t document = 0;
  int64_t tokens = 0;  ///< in the sequences before
};

namespace {

constexpr int64_t truncation_numbers = sizeof(Packed::Truncation) / sizeof(int64_t);

Range head(Range range, int64_t size) { return {range.begin, std::min(range.end, range.begin + size)}; }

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

Packed::Packed(TokenStore store, Form form, int64_t length)
    : store_(std::move(store)),
      form_(form),
      length_(length),
      joined_tokens_(store_.summary().tokens),
      size_(ceil_div(joined_tokens_, length)) {
  if (form == Form::concat) return;
  constexpr std::array names{"concat", "documents", "records", "single"};
  index_ =
      store_.derived(format_text("{}-{}", names.at(static_cast<size_t>(form)), length),
                     [store = store_, form, length](CacheFileWriter& to) { write_index(to, store, form, length); });
  size_ = (index_->count<char>() - int64_t{sizeof(Truncation)}) / int64_t{sizeof(Start)} - 1;
}

Packed::Packed(TokenStore store, DocumentSplit split, Side side, int64_t length)
    : store_(std::move(store)),
      form_(Form::concat),
      length_(length),
      split_(std::move(split)),
      side_(side),
      joined_tokens_(split_->tokens(side)),
      size_(ceil_div(joined_tokens_, length)) {}

// A sequence takes documents until the next does not fit. Nothing is padded, so a short sequence wastes no work.
void Packed::write_index(CacheFileWriter& index, const TokenStore& store, Form form, int64_t length) {
  Truncation truncation;
  int64_t tokens = 0;
  int64_t room = 0;
  store.for_each_document([&](int64_t document, Range whole) {
    const Range kept = head(whole, length);
    if (kept != whole) {
      ++truncation.documents;
      truncation.tokens += whole.end - kept.end;
      if (std::ranges::count(store.ignored({kept.begin + 1, kept.end}), 0) == 0) ++truncation.emptied;
    }
    if (kept.size() > room || form != Form::documents) {
      index.append_one(Start{document, tokens});
      room = length;
    }
    room -= kept.size();
    tokens += kept.size();
  });
  const int64_t blanks = form == Form::records ? store.summary().remarks[Remark::unanswered] : 0;
  for (int64_t i = 0; i <= blanks; ++i) index.append_one(Start{store.summary().documents, tokens});
  index.append_one(truncation);
}

Packed::Truncation Packed::truncation() const {
  if (!index_) return {};
  const int64_t end = index_->count<int64_t>();
  const auto numbers = index_->read<int64_t>({end - truncation_numbers, end});
  return {numbers[0], numbers[1], numbers[2]};
}

Packed::Start Packed::start_of(int64_t index) const {
  return index_ ? index_->at<Start>(index) : Start{.tokens = std::min(index * length_, joined_tokens_)};
}

Sequence Packed::sequence(int64_t index) const {
  const Start start = start_of(index);
  const Start end = start_of(index + 1);
  const Range tokens{start.tokens, end.tokens};
  if (tokens.empty()) return {{0}, {-1}, {0}};
  Sequence sequence;
  if (!index_) {
    append_segment(sequence, store_, split_ ? split_->locate(side_, tokens) : std::vector{tokens});
    return sequence;
  }
  const std::vector<int64_t> boundaries = store_.boundaries({start.document, end.document});
  for (size_t i = 1; i < boundaries.size(); ++i) {
    append_segment(sequence, store_, {head({boundaries[i - 1], boundaries[i]}, length_)});
  }
  return sequence;
}

int64_t Packed::tokens(Range sequences) const {
  return start_of(sequences.end).tokens - start_of(sequences.begin).tokens;
}

Range Packed::documents(int64_t index) const { return {start_of(index).document, start_of(index + 1).document}; }

std::string Packed::fingerprint() const {
  Digest digest;
  digest.add_run<char>(store_.summary().fingerprint).add(length_).add(static_cast<int64_t>(form_));
  if (split_) digest.add(split_->name()).add(static_cast<int64_t>(side_));
  return digest.hex();
}

}  // namespace trainer
