#include "base/random.h"

#include <bit>
#include <cmath>
#include <numbers>
#include <utility>

namespace trainer {

float Random::normal(uint64_t index) const {
  const uint64_t word = bits(index);
  const float radius = static_cast<float>((word >> 40) + 1) * 0x1p-24F;
  const float turn = static_cast<float>(word & 0xFFFFFF) * 0x1p-24F;
  return std::sqrt(-2 * std::log(radius)) * std::cos(2 * std::numbers::pi_v<float> * turn);
}

// A Feistel network permutes the next power of four; walking its cycle until a value lands below `size` restricts it.
uint64_t Random::permuted(uint64_t index, uint64_t size) const {
  constexpr int rounds = 8;
  const int half = static_cast<int>(std::bit_width(size | 15) + 1) / 2;
  const uint64_t mask = (uint64_t{1} << half) - 1;
  do {
    uint64_t left = index >> half;
    uint64_t right = index & mask;
    for (int round = 0; round < rounds; ++round) {
      left = std::exchange(right, left ^ (bits(right * rounds + round) & mask));
    }
    index = left << half | right;
  } while (index >= size);
  return index;
}

}  // namespace trainer
