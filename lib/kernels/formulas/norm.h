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
  TRAINER_HD float mean(int64_t row) const { return statistics ? statistics.at<float>(row, 0) : 0.0F; }
  TRAINER_HD float scale(int64_t row) const { return statistics ? statistics.at<float>(row, 1) : 1.0F; }
};

template <class Cursor, class Value>
TRAINER_HD Value weighted(const Cursor& at, Value value, const Tensor& weight, float offset = 0) {
  return weight ? value * (at.load(line(weight)) + offset) : value;
}

/// out[row] = scale * the sum of a * b * (weight + weight_offset) over the row. The weight may be absent.
struct DotRows : PerRow {
  Tensor a, b, weight;
  float* out = nullptr;
  float scale = 1;
  float weight_offset = 0;

  Extent extent() const { return {a.rows, a.cols}; }
  template <class Across>
  TRAINER_HD void apply(int64_t row, const Across& across) const {
    const float sum = across.sum([&](const auto& at) {
      return weighted(at, at.load(line(a, row)) * at.load(line(b, row)), weight, weight_offset);
    });
    if (across.leads()) out[row] = scale * sum;
  }
};

/// out = normalized(x) * (weight + weight_offset) + bias. While the row is at hand it also starts the residual sum,
/// sum = residual + sum_bias + second_sum_bias, onto which the layer's last GEMM accumulates.
struct Normalize : PerRow {
  NormInput in;
  Tensor weight, bias, out;
  float eps = 0;
  Tensor sum, residual, sum_bias, second_sum_bias;
  float* largest = nullptr;  ///< if given, raised to the greatest magnitude in `out`
  float weight_offset = 0;
  /// For an RMS norm of which `x` has only some columns: each whole row's mean of x * x.
  const float* row_means = nullptr;

  Extent extent() const { return in.extent(); }
  template <class Across>
  TRAINER_HD void apply(int64_t row, const Across& across) const {
    const auto x = across.hold(in.of(in.x, row));
    const auto start = across.hold(line(sum ? residual : sum, row));
    const float share = 1.0F / static_cast<float>(in.width);
    float mean = 0;
    float scale = 1;
    if (in.statistics) {
      if (in.centred) mean = share * across.sum([&](const auto& at) { return at.load(x); });
      const auto square = [&](const auto& at) {
        const auto deviation = at.load(x) - mean;
        return deviation * deviation;
      };
      const float variance = row_means != nullptr ? row_means[row] : share * across.sum(square);
      scale = 1.0F / sqrtf(variance + eps);
      if (across.leads()) {
        in.statistics.at<float>(row, 0) = mean;
        in.statistics.at<float>(row, 1) = scale;
      }
    }
    const auto write = [&](const auto& at) {
      const auto value =
          weighted(at, (at.load(x) - mean) * scale, weight, weight_offset) + load_or_zero(at, line(bias));
      at.store(in.of(out, row), value);
      if (sum) {
        const auto biases = load_or_zero(at, line(sum_bias)) + load_or_zero(at, line(second_sum_bias));
        at.store(line(sum, row), at.load(start) + biases);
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
  ColumnSums sums;  ///< the gradients of the norm's weight and bias
  float weight_offset = 0;
  const float* row_means = nullptr;  ///< as in Normalize, of x * d_out * (weight + weight_offset)

  Extent extent() const { return in.extent(); }
  template <class Across, class Sums>
  TRAINER_HD void apply(int64_t row, const Across& across, Sums& down) const {
    const auto x = across.hold(in.of(in.x, row));
    const auto incoming = across.hold(in.of(d_out, row));
    const auto passing = across.hold(line(d_residual, row));
    const float centre = in.mean(row);
    const float scale = in.scale(row);
    const auto normalized = [&](const auto& at) { return (at.load(x) - centre) * scale; };
    const auto gradient = [&](const auto& at) { return weighted(at, at.load(incoming), weight, weight_offset); };
    const float share = 1.0F / static_cast<float>(in.width);
    float mean = 0;
    float along = 0;
    if (row_means != nullptr) {
      along = row_means[row] * scale;
    } else if (in.statistics) {
      if (in.centred) mean = share * across.sum(gradient);
      along = share * across.sum([&](const auto& at) { return gradient(at) * normalized(at); });
    }
    across.each([&](const auto& at) {
      down.add(0, at, at.load(incoming) * normalized(at));
      down.add(1, at, at.load(incoming));
      const auto through_norm = (gradient(at) - mean - normalized(at) * along) * scale;
      at.store(in.of(d_x, row), through_norm + load_or_zero(at, passing));
    });
  }
};

/// The gradient of a bias: the sum of `d_out`'s rows. With `norm`, of that norm's weight. Each row of `out` sums one
/// of the records, or without those an equal run of the rows.
struct SumColumns : PerColumn {
  Tensor d_out;
  NormInput norm;
  Tensor out;
  bool accumulate = false;
  RecordRows records;

  TRAINER_HD Extent extent() const { return {d_out.rows * norm.heads, d_out.cols / norm.heads}; }
  TRAINER_HD Range part(int64_t index) const {
    const Range rows = records.starts ? records.among(d_out.rows, index)
                                      : run_of_rows(d_out.rows, ceil_div(d_out.rows, out.rows), index);
    return {rows.begin * norm.heads, rows.end * norm.heads};
  }
  template <class Cursor>
  TRAINER_HD auto term(int64_t row, const Cursor& at) const {
    // A typed cursor gets whole rows only. With no branch between them, the loads of several rows overlap.
    const int heads = Typed<Cursor> ? 1 : norm.heads;
    const auto gradient = at.load(head_line(d_out, row, heads, norm.width));
    const auto x = load_or_zero(at, head_line(norm.x, row, heads, norm.width));
    return gradient * ((x - norm.mean(row)) * norm.scale(row) + (norm.x ? 0.0F : 1.0F));
  }
};

}  // namespace trainer::op
