#include "data/sampler.h"

#include <cmath>

#include "base/error.h"
#include "base/random.h"
#include "base/sizes.h"
#include "data/subset.h"

namespace trainer {
namespace {

/// How many of the first `places` go to a source with that share. It works in fixed point, so that one more place adds
/// exactly 0 or 1, however many there are.
int64_t places_taken(int64_t places, double share) {
  constexpr int64_t one = int64_t{1} << 30;
  const int64_t step = std::llround(share * one);
  return places / one * step + (places % one * step + one / 2) / one;
}

}  // namespace

Sampler::Sampler(int64_t size, int64_t batch_size, bool shuffle, uint64_t seed)
    : sources_{{0, size}}, epoch_size_(size), batch_size_(std::min(batch_size, size)), shuffle_(shuffle), seed_(seed) {
  ensure(batch_size_ > 0, "a sampler has sequences and a batch size");
}

Sampler::Sampler(const Dataset& data, int64_t batch_size, bool shuffle, uint64_t seed)
    : Sampler(data.size(), batch_size, shuffle, seed) {
  const std::vector<Dataset::Part>& parts = data.parts();
  if (parts.size() == 1 || !parts.front().share) return;
  sources_.resize(parts.size());
  double sequences = 0;  // in an epoch, of this source and those after it
  int64_t first = data.size();
  for (size_t i = parts.size(); i-- > 0;) {
    const Subset& part = *parts[i].sequences;
    const double mean_length = static_cast<double>(part.tokens()) / static_cast<double>(part.size());
    const double own = *parts[i].share * static_cast<double>(data.tokens()) / mean_length;
    sequences += own;
    first -= part.size();
    sources_[i] = {first, part.size(), own / sequences};
  }
  epoch_size_ = std::max<int64_t>(std::llround(sequences), 1);
  batch_size_ = std::min(batch_size, epoch_size_);
}

int64_t Sampler::steps_per_epoch() const { return ceil_div(epoch_size_, batch_size_); }

int64_t Sampler::sequence_at(int64_t place) const {
  size_t number = 0;
  for (;; ++number) {
    const int64_t taken = places_taken(place, sources_[number].share);
    const bool is_its_turn = places_taken(place + 1, sources_[number].share) > taken;
    place = is_its_turn ? taken : place - taken;
    if (is_its_turn) break;
  }
  const Source& source = sources_[number];
  if (!shuffle_) return source.first + place % source.size;
  Random order = Random(seed_, Purpose::shuffle).fork(place / source.size);
  if (number > 0) order = order.fork(number);
  return source.first + static_cast<int64_t>(order.permuted(place % source.size, source.size));
}

std::vector<int64_t> Sampler::batch(int64_t step) const {
  const int64_t before = step / steps_per_epoch() * epoch_size_;
  const int64_t first = step % steps_per_epoch() * batch_size_;
  std::vector<int64_t> indices;
  for (int64_t i = first; i < std::min(first + batch_size_, epoch_size_); ++i) {
    indices.push_back(sequence_at(before + i));
  }
  return indices;
}

}  // namespace trainer
