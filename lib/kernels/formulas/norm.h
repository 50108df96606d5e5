#pragma once

#include "kernels/formulas/formula.h"

namespace trainer::op {

/// The input of a layer norm or an RMS norm, over whole rows or over each head of them. A norm may run as two halves:
/// one with no weight, and one with no statistics, whose `x` is normalized already.
struct NormInput {
  Tensor x;           ///< [tokens, heads * width]
  Tensor statistics;  ///< fp32 [tokens * heads, 2]: the mean (zero for RMS), and one over the deviation
  int heads = 1;
  int64_t width = 0;
  bool centred = true;

  Extent extent() const { return {x.rows * heads, width}; }
  TRAINER_HD Line of(const Tensor& tensor, int64_t row) const { return head_line(tensor, row, heads, width); }
  template <class Cursor>
  TRAINER_HD auto normalized(int64_t row, const Cursor& at) const {
    const auto value = at.load(of(x, row));
    return statistics ? (value - statistics.at<float>(row, 0)) * statistics.at<float>(row, 1) : value;
  }
};

template <class Cursor, class Value>
TRAINER_HD Value weighted(const Cursor& at, Value value, const Tensor& weight) {
  return weight ? value * at.load(line(weight)) : value;
}

/// out = normalized(x) * weight + bias. While the row is at hand it also starts the residual sum,
/// sum = residual + sum_bias + second_sum_bias, onto which the layer's last product accumulates.
struct Normalize : PerRow {
  NormInput in;
  Tensor weight, bias, out;
  float eps = 0;
  Tensor sum, residual, sum_bias, second_sum_bias;
  float* largest = nullptr;  ///< if given, raised to the greatest magnitude in `out`

  Extent extent() const { return in.extent(); }
  template <class Across>
  TRAINER_HD void apply(int64_t row, const Across& across) const {
    const Line x = in.of(in.x, row);
    const float share = 1.0F / static_cast<float>(in.width);
    float mean = 0;
    float scale = 1;
    if (in.statistics) {
      if (in.centred) mean = share * across.sum([&](const auto& at) { return at.load(x); });
      const float variance = share * across.sum([&](const auto& at) {
        const auto deviation = at.load(x) - mean;
        return deviation * deviation;
      });
      scale = 1.0F / sqrtf(variance + eps);
      if (across.leads()) {
        in.statistics.at<float>(row, 0) = mean;
        in.statistics.at<float>(row, 1) = scale;
      }
    }
    const auto write = [&](const auto& at) {
      const auto value = weighted(at, (at.load(x) - mean) * scale, weight) + load_or_zero(at, bias);
      at.store(in.of(out, row), value);
      if (sum) {
        const auto biases = load_or_zero(at, sum_bias) + load_or_zero(at, second_sum_bias);
        at.store(line(sum, row), at.load(line(residual, row)) + biases);
      }
      return abs(value);
    };
    if (largest == nullptr) return across.each(write);
    const float greatest = across.max(write);
    if (across.leads()) raise_to(largest, greatest);
  }
};

/// d_x = d_residual + the norm's input gradient. `d_residual` may be absent, or be `d_x`.
struct NormalizeBackward : PerRow {
  NormInput in;
  Tensor weight, d_out, d_residual, d_x;

  Extent extent() const { return in.extent(); }
  template <class Across>
  TRAINER_HD void apply(int64_t row, const Across& across) const {
    const float share = 1.0F / static_cast<float>(in.width);
    const Line incoming = in.of(d_out, row);
    const auto gradient = [&](const auto& at) { return weighted(at, at.load(incoming), weight); };
    if (!in.statistics) {
      return across.each(
          [&](const auto& at) { at.store(in.of(d_x, row), gradient(at) + load_or_zero(at, d_residual, row)); });
    }
    const float mean = in.centred ? share * across.sum(gradient) : 0.0F;
    const float along = share * across.sum([&](const auto& at) { return gradient(at) * in.normalized(row, at); });
    const float scale = in.statistics.at<float>(row, 1);
    across.each([&](const auto& at) {
      const auto through_norm = (gradient(at) - mean - in.normalized(row, at) * along) * scale;
      at.store(in.of(d_x, row), through_norm + load_or_zero(at, d_residual, row));
    });
  }
};

/// The gradient of a bias: the sum of `d_out`'s rows. With `norm`, of that norm's weight.
struct SumColumns : PerColumn {
  Tensor d_out;
  NormInput norm;
  Tensor out;
  bool accumulate = false;

  Extent extent() const { return norm.x ? norm.extent() : Extent{d_out.rows, d_out.cols}; }
  template <class Cursor>
  TRAINER_HD auto term(int64_t row, const Cursor& at) const {
    return norm.x ? at.load(norm.of(d_out, row)) * norm.normalized(row, at) : at.load(line(d_out, row));
  }
};

}  // namespace trainer::op
