#pragma once

#include "kernels/formulas/formula.h"

namespace trainer::op {

/// cap * tanh(x / cap); x itself for a cap of 0.
template <class Value>
TRAINER_HD Value capped(Value x, float cap) {
  if (cap == 0) return x;
  return cap - 2 * cap / (exp(x * (2 / cap)) + 1.0F);
}

/// The derivative of that, from its result.
template <class Value>
TRAINER_HD Value slope_of_capped(Value result, float cap) {
  if (cap == 0) return Value(1.0F);
  const Value share = result * (1 / cap);
  return 1.0F - share * share;
}

/// x = capped(scale * (x + bias))
struct SoftCap : Map {
  Tensor x, bias;
  float scale = 1;
  float cap = 0;

  Extent extent() const { return {x.rows, x.cols}; }
  template <class Cursor>
  TRAINER_HD void apply(int64_t row, const Cursor& at) const {
    at.store(line(x, row), capped((at.load(line(x, row)) + load_or_zero(at, line(bias))) * scale, cap));
  }
};

}  // namespace trainer::op
