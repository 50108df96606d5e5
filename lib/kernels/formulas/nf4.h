#pragma once

#include <utility>

#include "kernels/formulas/formula.h"

namespace trainer::op {

/// Weights that share one scale: neighbours along a projection's input, as in the QLoRA paper.
constexpr int64_t nf4_block = 64;

/// The 16 levels of NormalFloat, quantiles of a normal distribution scaled to [-1, 1].
TRAINER_HD constexpr float nf4_level(int code) {
  constexpr float levels[] = {-1.0F,          -0.6961928010F, -0.5250730515F, -0.3949174881F,
                              -0.2844413817F, -0.1847734302F, -0.0910500363F, 0.0F,
                              0.0795802996F,  0.1609302014F,  0.2461123019F,  0.3379152417F,
                              0.4407098293F,  0.5626170039F,  0.7229568362F,  1.0F};
  return levels[code];
}

template <int code>
constexpr float nf4_midpoint = (nf4_level(code) + nf4_level(code + 1)) / 2;

template <class Value, int first = 0, int count = 16, class Bits>
TRAINER_HD Value nf4_value(Bits code) {
  if constexpr (count == 1) {
    constexpr float level = nf4_level(first);
    return Value(level);
  } else {
    constexpr int half = count / 2;
    return select((code & uint32_t{half}) == 0U, nf4_value<Value, first, half>(code),
                  nf4_value<Value, first + half, half>(code));
  }
}

/// The code of the level nearest to `value / scale`, for a float or a vector.
template <class Value>
TRAINER_HD auto nf4_code(Value value, Value scale) {
  constexpr float least = 1e-38F;
  const Value unit = value * (1.0F / select(scale < least, Value(least), scale));
  Value count = 0x1p23F;  // whose lowest bits count in ones
  [&]<int... code>(std::integer_sequence<int, code...>) {
    ((count = count + select(Value(nf4_midpoint<code>) < unit, Value(1.0F), Value(0.0F))), ...);
  }(std::make_integer_sequence<int, 15>());
  return bits_of(count) & 15U;
}

/// A matrix in both forms. Byte [r, c] of `codes` holds column c in its low half, and column c + cols / 2 in its high.
struct Nf4Matrix {
  Tensor codes;   ///< uint8 [rows, cols / 2]
  Tensor scales;  ///< fp32 [rows, cols / 64], or [rows / 64, cols] where the input runs down the rows
  Tensor values;

  TRAINER_HD bool blocks_lie_in_rows() const { return scales.rows == values.rows; }
  template <class Cursor>
  TRAINER_HD auto scale(int64_t row, int64_t start, const Cursor& at) const {
    return blocks_lie_in_rows() ? typename Cursor::Value(scales.at<float>(row, (start + at.col) / nf4_block))
                                : at.load(floats(scales, row / nf4_block, start));
  }
};

/// Writes the values.
struct WidenNf4 : Map {
  Nf4Matrix of;

  Extent extent() const { return {of.codes.rows, of.codes.cols}; }
  template <class Cursor>
  TRAINER_HD void apply(int64_t row, const Cursor& at) const {
    const auto pair = at.load_bits(line(of.codes, row));
    for (int half = 0; half < 2; ++half) {
      const int64_t start = half * of.codes.cols;
      at.store(line(of.values, row, start),
               nf4_value<typename Cursor::Value>(half == 0 ? pair : pair >> 4) * of.scale(row, start, at));
    }
  }
};

/// Writes the scales: each block's greatest magnitude. That of a block with a value that is not finite is NaN, since no
/// code could show it. The values and the scales are dense.
struct FindNf4Scales : PerRow {
  Nf4Matrix of;

  Extent extent() const {
    return of.blocks_lie_in_rows() ? Extent{of.scales.size(), nf4_block} : Extent{of.scales.rows, of.scales.cols};
  }
  template <class Across>
  TRAINER_HD void apply(int64_t index, const Across& across) const {
    if (of.blocks_lie_in_rows()) {
      const Line block = line(of.values, 0, index * nf4_block);
      const float largest = across.max([&](const auto& at) { return abs(at.load(block)); });
      const float zero_or_nan = across.sum([&](const auto& at) { return at.load(block) * 0.0F; });
      if (across.leads()) of.scales.at<float>(0, index) = largest + zero_or_nan;
      return;
    }
    across.each([&](const auto& at) {
      typename std::remove_cvref_t<decltype(at)>::Value largest = 0.0F;
      auto zero_or_nan = largest;
      for (int64_t row = index * nf4_block; row < (index + 1) * nf4_block; ++row) {
        const auto value = at.load(line(of.values, row));
        largest = max(largest, abs(value));
        zero_or_nan = zero_or_nan + value * 0.0F;
      }
      at.store(floats(of.scales, index), largest + zero_or_nan);
    });
  }
};

/// Writes the codes, after the scales.
struct QuantiseNf4 : Map {
  Nf4Matrix of;

  Extent extent() const { return {of.codes.rows, of.codes.cols}; }
  template <class Cursor>
  TRAINER_HD void apply(int64_t row, const Cursor& at) const {
    const auto code = [&](int64_t start) {
      return nf4_code(at.load(line(of.values, row, start)), of.scale(row, start, at));
    };
    at.store_bytes(line(of.codes, row), code(0) | code(of.codes.cols) << 4);
  }
};

}  // namespace trainer::op
