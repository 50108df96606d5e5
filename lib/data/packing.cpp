#include "data/packing.h"

#include <algorithm>

#include "data/digest.h"

namespace trainer {

struct Packed::Start {
  int64_t document = 0;
  int64_t tokens = 0;  ///< in the sequences before
};

namespace {

constexpr int64_t header_size = sizeof(Packed::Truncation);

Range head(Range range, int64_t size) { return {range.begin, std::min(range.end, range.begin + size)}; }

/// Appends tokens that attend to each other and to nothing before them.
void append_segment(Sequence& sequence, const TokenStore& store, Range range) {
  const std::vector<int32_t> tokens = store.tokens(range);
  const std::vector<uint8_t> ignored = store.ignored(range);
  sequence.starts.push_back(static_cast<int32_t>(sequence.tokens.size()));
  sequence.tokens.insert(sequence.tokens.end(), tokens.begin(), tokens.end());
  for (size_t i = 1; i < tokens.size(); ++i) sequence.targets.push_back(ignored[i] != 0 ? -1 : tokens[i]);
  sequence.targets.push_back(-1);
}

}  // namespace

Packed::Packed(TokenStore store, Form form, int64_t length)
    : store_(std::move(store)), form_(form), length_(length), size_(ceil_div(store_.summary().tokens, length)) {
  if (form == Form::concat) return;
  const fs::path path = store_.folder() / std::format("{}-{}", form == Form::records ? "records" : "documents", length);
  if (!fs::exists(path)) write_index(path);
  index_.emplace(path, File::Mode::read);
  index_->read(0, &truncation_, header_size);
  size_ = (index_->size() - header_size) / int64_t{sizeof(Start)} - 1;
}

// A sequence takes documents until the next does not fit. Nothing is padded, so a short sequence wastes no work.
void Packed::write_index(const fs::path& path) const {
  const File file(temporary_beside(path), File::Mode::create);
  int64_t offset = header_size;
  std::vector<Start> starts;
  const auto flush = [&] {
    const int64_t bytes = std::ssize(starts) * int64_t{sizeof(Start)};
    file.write(offset, starts.data(), bytes);
    offset += bytes;
    starts.clear();
  };
  Truncation truncation;
  Start next;
  int64_t room = 0;
  while (next.document < store_.summary().documents) {
    const auto boundaries = store_.boundaries(head({next.document, store_.summary().documents}, 1 << 16));
    for (size_t i = 1; i < boundaries.size(); ++i, ++next.document) {
      const Range kept = head({boundaries[i - 1], boundaries[i]}, length_);
      if (kept.end < boundaries[i]) {
        ++truncation.documents;
        truncation.tokens += boundaries[i] - kept.end;
        if (std::ranges::count(store_.ignored({kept.begin + 1, kept.end}), 0) == 0) ++truncation.emptied;
      }
      if (kept.size() > room || form_ == Form::records) {
        starts.push_back(next);
        room = length_;
      }
      room -= kept.size();
      next.tokens += kept.size();
    }
    flush();
  }
  starts.assign(1 + (form_ == Form::records ? store_.summary().skipped : 0), next);
  flush();
  file.write(0, &truncation, header_size);
  file.sync();
  // A link never replaces the index that another job has open, which a rename would cut off on NFS.
  std::error_code error;
  fs::create_hard_link(file.path(), path, error);
  if (!fs::exists(path)) publish(file.path(), path);
  fs::remove(file.path(), error);
}

Packed::Start Packed::start_of(int64_t index) const {
  Start start{.tokens = std::min(index * length_, store_.summary().tokens)};
  if (index_) index_->read(header_size + index * int64_t{sizeof(Start)}, &start, sizeof start);
  return start;
}

Sequence Packed::sequence(int64_t index) const {
  const Start start = start_of(index);
  const Start end = start_of(index + 1);
  if (start.tokens == end.tokens) return {{0}, {-1}, {0}};
  const auto boundaries =
      index_ ? store_.boundaries({start.document, end.document}) : std::vector{start.tokens, end.tokens};
  Sequence sequence;
  for (size_t i = 1; i < boundaries.size(); ++i) {
    append_segment(sequence, store_, head({boundaries[i - 1], boundaries[i]}, length_));
  }
  return sequence;
}

int64_t Packed::tokens(Range sequences) const {
  return start_of(sequences.end).tokens - start_of(sequences.begin).tokens;
}

std::string Packed::fingerprint() const {
  return Digest().add_run<char>(store_.summary().fingerprint).add(length_).add(static_cast<int64_t>(form_)).hex();
}

}  // namespace trainer
