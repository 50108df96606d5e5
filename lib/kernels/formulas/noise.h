#pragma once

#include "kernels/formulas/formula.h"

namespace trainer::op {

/// ChaCha20's key, and the three words of its nonce.
struct KeyStream {
  uint32_t key[8];
  uint32_t nonce[3];
};

template <class Bits>
TRAINER_HD void quarter_round(Bits& a, Bits& b, Bits& c, Bits& d) {
  const auto mix = [](Bits& sum, Bits term, Bits& mixed, int by) {
    sum = sum + term;
    mixed = mixed ^ sum;
    mixed = (mixed << by) | (mixed >> (32 - by));
  };
  mix(a, b, d, 16);
  mix(c, d, b, 12);
  mix(a, b, d, 8);
  mix(c, d, b, 7);
}

/// Calls `use(i, a, b, c, d)` with words 4i to 4i + 3 of block `counter` of the stream, as RFC 8439 defines it.
template <class Bits, class Use>
TRAINER_HD void chacha20(const KeyStream& s, Bits counter, Use use) {
  const Bits start[16] = {0x61707865U, 0x3320646EU, 0x79622D32U, 0x6B206574U, s.key[0], s.key[1],
                          s.key[2],    s.key[3],    s.key[4],    s.key[5],    s.key[6], s.key[7],
                          counter,     s.nonce[0],  s.nonce[1],  s.nonce[2]};
  Bits x[16] = {start[0], start[1], start[2],  start[3],  start[4],  start[5],  start[6],  start[7],
                start[8], start[9], start[10], start[11], start[12], start[13], start[14], start[15]};
  for (int round = 0; round < 20; round += 2) {
    quarter_round(x[0], x[4], x[8], x[12]);
    quarter_round(x[1], x[5], x[9], x[13]);
    quarter_round(x[2], x[6], x[10], x[14]);
    quarter_round(x[3], x[7], x[11], x[15]);
    quarter_round(x[0], x[5], x[10], x[15]);
    quarter_round(x[1], x[6], x[11], x[12]);
    quarter_round(x[2], x[7], x[8], x[13]);
    quarter_round(x[3], x[4], x[9], x[14]);
  }
  use(0, x[0] + start[0], x[1] + start[1], x[2] + start[2], x[3] + start[3]);
  use(1, x[4] + start[4], x[5] + start[5], x[6] + start[6], x[7] + start[7]);
  use(2, x[8] + start[8], x[9] + start[9], x[10] + start[10], x[11] + start[11]);
  use(3, x[12] + start[12], x[13] + start[13], x[14] + start[14], x[15] + start[15]);
}

/// Adds Gaussian noise to whole tiles of a tensor's elements. A tile is 8 lines of 64, and each of its columns comes
/// from one block of the stream, by Box and Muller's method. A radius takes 69 bits, so the tails reach 9.8 deviations.
struct AddNoise : Map {
  static constexpr int64_t line_size = 64;
  static constexpr int64_t tile_size = 8 * line_size;

  Tensor tiles;  ///< fp32 [count, tile_size]
  int64_t first_tile = 0;
  float deviation = 0;
  KeyStream stream{};

  Extent extent() const { return {tiles.rows, line_size}; }
  template <class Cursor>
  TRAINER_HD void apply(int64_t tile, const Cursor& columns) const {
    columns.sparing_registers([&](const auto& at) {
      const auto counter = at.columns() + static_cast<uint32_t>((first_tile + tile) * line_size);
      chacha20(stream, counter, [&](int pair, auto high, auto middle, auto low, auto turn) {
        using std::abs, std::sin, std::sqrt;
        constexpr float step = 0x1p-23F;
        constexpr float pi = 3.14159265F;
        const auto uniform =
            unit_interval(high) + step * (unit_interval(middle) + step * (unit_interval(low) + step / 2));
        const auto radius = deviation * sqrt(2.0F * abs(ln(uniform)));
        const auto angle = 2 * pi * unit_interval(turn) - pi;
        const Line first = line(tiles, tile, 2 * pair * line_size);
        const Line second = line(tiles, tile, (2 * pair + 1) * line_size);
        at.store(first, at.load(first) + radius * sin(angle));
        at.store(second, at.load(second) + radius * sin(angle + pi / 2));
      });
    });
  }
};

}  // namespace trainer::op
