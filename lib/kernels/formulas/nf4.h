#pragma once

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

/// Widens a 4-bit matrix. Byte [r, c] of `codes` holds column c in its low half, and column c + cols / 2 in its high.
struct WidenNf4 : Map {
  Tensor codes;   ///< uint8 [rows, cols / 2]
  Tensor scales;  ///< fp32 [rows, cols / 64], or [rows / 64, cols] where the input runs down the rows
  Tensor out;

  Extent extent() const { return {codes.rows, codes.cols}; }
  template <class Cursor>
  TRAINER_HD void apply(int64_t row, const Cursor& at) const {
    using Value = typename Cursor::Value;
    const auto pair = at.load_bits(line(codes, row));
    for (int half = 0; half < 2; ++half) {
      const int64_t start = half * codes.cols;
      const Value scale = scales.rows == out.rows ? Value(scales.at<float>(row, (start + at.col) / nf4_block))
                                                  : at.load(line(scales, row / nf4_block, start));
      at.store(line(out, row, start), nf4_value<Value>(half == 0 ? pair : pair >> 4) * scale);
    }
  }
};

}  // namespace trainer::op
