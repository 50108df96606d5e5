#pragma once

#include "base/random.h"
#include "kernels/formulas/formula.h"

namespace trainer::op {

/// A dropout mask that is a function of the place in the model, the step, the token and the column.
struct Dropout {
  float rate = 0;
  Random random{0, Purpose::dropout};
  Tensor tokens;  ///< int32 [1, rows]: each row's number among all tokens of the step
  uint32_t first_column = 0;

  template <class Value, class Cursor>
  TRAINER_HD Value operator()(Value x, int64_t row, const Cursor& at) const {
    if (rate == 0) return x;
    const auto hash = hashed(at.columns() + first_column, random.bits(tokens.at<int32_t>(0, row)));
    return select(unit_interval(hash) < rate, Value(0.0F), x * (1 / (1 - rate)));
  }
};

/// out = residual + scale * dropout(x + bias + second_bias). Any input may be absent, or be `out`. With `x` alone, it
/// converts.
struct Combine : Map {
  Tensor out, x, bias, second_bias, residual;
  Dropout dropout;
  float scale = 1;

  Extent extent() const { return {out.rows, out.cols}; }
  template <class Cursor>
  TRAINER_HD void apply(int64_t row, const Cursor& at) const {
    const auto start = load_or_zero(at, line(residual, row));
    const auto value = load_or_zero(at, line(x, row)) + load_or_zero(at, line(bias));
    at.store(line(out, row), dropout(value + load_or_zero(at, line(second_bias)), row, at) * scale + start);
  }
};

enum class Curve { gelu_tanh, gelu_erf, silu };

template <class Value>
struct Slope {
  Value value, derivative;
};

/// Each curve is x * p(x) for a distribution function p.
template <class Value, class Cursor>
TRAINER_HD Slope<Value> evaluate(Curve curve, Value x, const Cursor& at) {
  if (curve == Curve::gelu_erf) {
    // Abramowitz and Stegun 7.1.26, within 1.5e-7 of erf, which shares its exponential with the density.
    const Value t = reciprocal_for(at, 1.0F + 0.23164189F * abs(x));
    const Value bell = exp_for(at, -0.5F * x * x);
    const Value series =
        0.254829592F + t * (-0.284496736F + t * (1.421413741F + t * (-1.453152027F + t * 1.061405429F)));
    const Value tail = 0.5F * t * series * bell;
    const Value p = select(x < 0.0F, tail, 1.0F - tail);
    return {x * p, p + x * bell * 0.39894228F};
  }
  // (1 + tanh u) / 2 is the logistic function of 2u.
  const float linear = curve == Curve::silu ? 1.0F : 1.59576912F;
  const float cubic = curve == Curve::silu ? 0.0F : 0.07135482F;
  const Value square = x * x;
  const Value p = reciprocal_for(at, 1.0F + exp_for(at, x * (-linear - cubic * square)));
  return {x * p, p + x * p * (1.0F - p) * (linear + 3 * cubic * square)};
}

/// curve(x + bias), times (up + up_bias) where the MLP is gated.
struct Activation {
  Curve curve = Curve::gelu_tanh;
  Tensor x, bias, up, up_bias;

  template <class Value>
  struct Terms {
    Slope<Value> slope;
    Value factor;
  };

  template <class Cursor>
  TRAINER_HD auto terms(int64_t row, const Cursor& at) const {
    const auto gate = load_or_zero(at, line(up, row));
    const auto input = at.load(line(x, row)) + load_or_zero(at, line(bias));
    using Value = typename Cursor::Value;
    return Terms<Value>{evaluate(curve, input, at), up ? gate + load_or_zero(at, line(up_bias)) : Value(1.0F)};
  }
};

struct Activate : Map {
  Activation in;
  Tensor out;
  float* largest = nullptr;

  Extent extent() const { return {out.rows, out.cols}; }
  template <class Cursor>
  TRAINER_HD auto apply(int64_t row, const Cursor& at) const {
    const auto terms = in.terms(row, at);
    const auto value = terms.slope.value * terms.factor;
    at.store(line(out, row), value);
    return abs(value);
  }
};

struct ActivateBackward : Map {
  Activation in;
  Tensor d_out, d_x, d_up;
  float* largest = nullptr;
  ColumnSums sums;  ///< of `d_x` and `d_up`: the biases' gradients

  Extent extent() const { return {d_out.rows, d_out.cols}; }
  template <class Cursor, class Sums>
  TRAINER_HD auto apply(int64_t row, const Cursor& at, Sums& down) const {
    const auto gradient = at.load(line(d_out, row));
    const auto terms = in.terms(row, at);
    const auto through_curve = gradient * terms.slope.derivative * terms.factor;
    at.store(line(d_x, row), through_curve);
    down.add(0, at, through_curve);
    if (!d_up) return abs(through_curve);
    const auto through_factor = gradient * terms.slope.value;
    at.store(line(d_up, row), through_factor);
    down.add(1, at, through_factor);
    return max(abs(through_curve), abs(through_factor));
  }
};

/// Rotates columns i and i + pairs of each head, in place. The backward pass is the opposite rotation.
struct Rotate : Map {
  Tensor x;          ///< [tokens, heads * head size]
  Tensor table;      ///< fp32 [positions, 2 * pairs]: cosines, then sines
  Tensor positions;  ///< int32 [1, tokens]
  int heads = 1;
  int head_size = 0;
  float direction = 1;
  Tensor bias;  ///< of the last heads, or absent; added before the rotation, and only to the columns that rotate

  Extent extent() const { return {x.rows * heads, table.cols / 2}; }
  template <class Cursor>
  TRAINER_HD void apply(int64_t row, const Cursor& at) const {
    const int64_t pairs = table.cols / 2;
    const Line first = head_line(x, row, heads, head_size);
    const Line second{first.data, first.type, first.offset + pairs};
    auto a = at.load(first);
    auto b = at.load(second);
    const int32_t position = positions.at<int32_t>(0, static_cast<uint32_t>(row) / heads);
    const auto cosine = at.load(floats(table, position));
    const auto sine = at.load(floats(table, position, pairs)) * direction;
    const int64_t biased = int64_t{static_cast<uint32_t>(row) % heads} * head_size - (x.cols - bias.cols);
    if (biased >= 0) {
      a = a + at.load(line(bias, 0, biased));
      b = b + at.load(line(bias, 0, biased + pairs));
    }
    at.store(first, a * cosine - b * sine);
    at.store(second, b * cosine + a * sine);
  }
};

/// out[i] = table[indices[i] - first], or zero outside the table; added to `out` if `accumulate`.
struct Gather : Map {
  Tensor out, table;
  Tensor indices;  ///< int32 [1, rows]
  int64_t first = 0;
  bool accumulate = false;

  Extent extent() const { return {out.rows, out.cols}; }
  template <class Cursor>
  TRAINER_HD void apply(int64_t row, const Cursor& at) const {
    const int64_t index = indices.at<int32_t>(0, row) - first;
    auto value = index >= 0 && index < table.rows ? at.load(line(table, index)) : typename Cursor::Value(0.0F);
    if (accumulate) value = value + at.load(line(out, row));
    at.store(line(out, row), value);
  }
};

/// Rows grouped by their index, so that each row of a table has one writer and its sum one order.
struct Grouping {
  Tensor indices;  ///< int32 [1, rows]
  Tensor order;    ///< int32 [1, rows]: the rows, sorted by index
  Tensor starts;   ///< int32 [1, groups + 1]: where each group begins in `order`
};

/// table[indices[i] - first] += x[i], for the indices within the table.
struct Scatter : Map {
  Tensor table, x;
  Grouping groups;
  int64_t first = 0;
  bool overwrites = false;  ///< those rows of the table start from zero

  Extent extent() const { return {groups.starts.cols - 1, x.cols}; }
  template <class Cursor>
  TRAINER_HD void apply(int64_t group, const Cursor& at) const {
    const int32_t* order = &groups.order.at<int32_t>(0, 0);
    const int32_t* starts = &groups.starts.at<int32_t>(0, group);
    const int64_t index = groups.indices.at<int32_t>(0, order[starts[0]]) - first;
    if (index < 0 || index >= table.rows) return;
    auto sum = overwrites ? typename Cursor::Value(0.0F) : at.load(line(table, index));
    for (int32_t i = starts[0]; i < starts[1]; ++i) sum = sum + at.load(line(x, order[i]));
    at.store(line(table, index), sum);
  }
};

}  // namespace trainer::op
