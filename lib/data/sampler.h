#pragma once

#include <cstdint>
#include <vector>

namespace trainer {

/// Which sequences each step takes: a pure function of the arguments, so every rank and every resume agree.
/// An epoch visits each sequence once, in a new order if shuffled; its last batch may be short.
class Sampler {
 public:
  Sampler(int64_t size, int64_t batch_size, bool shuffle, uint64_t seed);

  int64_t steps_per_epoch() const;

  /// `step` counts from 0, across epochs.
  std::vector<int64_t> batch(int64_t step) const;

 private:
  int64_t size_;
  int64_t batch_size_;
  bool shuffle_;
  uint64_t seed_;
};

}  // namespace trainer
