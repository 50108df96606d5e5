#include "data/subset.h"

#include <algorithm>
#include <ranges>

#include "base/error.h"
#include "base/random.h"
#include "data/packing.h"
#include "token_cache/digest.h"

namespace trainer {

Subset::Subset(std::shared_ptr<const Packed> corpus, const Selection& selection)
    : corpus_(std::move(corpus)),
      selection_(selection),
      size_(std::min(selection.side == Side::kept ? corpus_->size() - selection.held_out : selection.held_out,
                     selection.limit.value_or(corpus_->size()))),
      tokens_(count_tokens()) {}

int64_t Subset::held_out_position(int64_t stretch) const {
  const Range range = even_part(corpus_->size(), selection_.held_out, stretch);
  const uint64_t draw = Random(selection_.seed, Purpose::validation_split).bits(stretch);
  return range.begin + static_cast<int64_t>(draw % range.size());
}

int64_t Subset::position(int64_t index) const {
  if (selection_.side == Side::held_out) return held_out_position(index);
  // The held-out sequence of stretch s has position - s kept ones before it, a number that never falls as s grows.
  const auto stretches = std::views::iota(int64_t{0}, selection_.held_out);
  const auto after =
      std::ranges::partition_point(stretches, [&](int64_t s) { return held_out_position(s) - s <= index; });
  return index + static_cast<int64_t>(after - stretches.begin());
}

int64_t Subset::count_tokens() const {
  const int64_t end = position(size_ - 1) + 1;
  int64_t held_out = 0;
  for (int64_t stretch = 0; stretch < (selection_.side == Side::kept ? end - size_ : size_); ++stretch) {
    const int64_t at = held_out_position(stretch);
    held_out += corpus_->tokens({at, at + 1});
  }
  return selection_.side == Side::kept ? corpus_->tokens({0, end}) - held_out : held_out;
}

Subset Subset::first(int64_t count) const {
  return {corpus_, {selection_.side, selection_.held_out, selection_.seed, count}};
}

Sequence Subset::sequence(int64_t index) const {
  ensure(index >= 0 && index < size_, "a sequence's index is within its data set");
  return corpus_->sequence(position(index));
}

std::string Subset::fingerprint() const {
  Digest digest;
  digest.add(corpus_->fingerprint()).add(size_).add(static_cast<int64_t>(selection_.side)).add(selection_.held_out);
  return digest.add(selection_.held_out > 0 ? static_cast<int64_t>(selection_.seed) : 0).hex();
}

}  // namespace trainer
