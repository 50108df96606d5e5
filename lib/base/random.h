#pragma once

#include <cstdint>
#include <string_view>

#include "base/host_device.h"

namespace trainer {

/// What random numbers are for. Each purpose has a sequence of its own. Results depend on these values: only append.
enum class Purpose : uint64_t { initialization = 1, shuffle, validation_split, dropout, sampling, rounding };

/// A counter-based generator: a number is a function of a key and an index, so it is the same on every layout.
/// Not cryptographic.
class Random {
 public:
  TRAINER_HD Random(uint64_t seed, Purpose purpose) : key_(mix(mix(seed) + static_cast<uint64_t>(purpose))) {}

  /// An independent generator for a step, an epoch, a tensor and so on.
  TRAINER_HD Random fork(uint64_t label) const { return Random(mix(bits(label) ^ 0xD1B54A32D192ED03ULL)); }

  Random fork(std::string_view name) const {
    Random forked = *this;
    for (const char letter : name) forked = forked.fork(static_cast<unsigned char>(letter));
    return forked;
  }

  TRAINER_HD uint64_t bits(uint64_t index) const { return mix(key_ + index * 0x9E3779B97F4A7C15ULL); }

  /// Uniform in [0, 1).
  TRAINER_HD double uniform(uint64_t index) const { return static_cast<double>(bits(index) >> 11) * 0x1p-53; }

  /// Standard normal.
  float normal(uint64_t index) const;

  /// Where a pseudo-random permutation of [0, size) sends `index`. Takes no memory.
  uint64_t permuted(uint64_t index, uint64_t size) const;

 private:
  TRAINER_HD explicit Random(uint64_t key) : key_(key) {}

  /// SplitMix64's output function.
  static TRAINER_HD uint64_t mix(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL;
    return x ^ (x >> 31);
  }

  uint64_t key_;
};

}  // namespace trainer
