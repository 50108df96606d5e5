#pragma once

#include <variant>

#include "kernels/formulas/formula.h"

/// The steps between the GEMMs of the CPU's attention, on a tile of [queries, keys] scores.
namespace trainer::op {

/// Row r sees the columns up to r + diagonal, and at most `window` of them.
struct CausalMask {
  int64_t diagonal = 0;
  int64_t window = 0;

  template <class Cursor, class Value>
  TRAINER_HD Value operator()(int64_t row, const Cursor& at, Value score) const {
    // Unsigned, so a column after the last one is very far back.
    const auto back = static_cast<uint32_t>(row + diagonal) - at.columns();
    return select(back < static_cast<uint32_t>(window), score, Value(-INFINITY));
  }
};

/// Replaces scores by their exponentials, less the largest score that their row has had so far. The row's sum and its
/// output so far are rescaled to match. The caller divides the output by the sum in the end.
struct Softmax : PerRow {
  Tensor scores, out;
  CausalMask mask;
  float* largest = nullptr;
  float* sums = nullptr;

  Extent extent() const { return {scores.rows, scores.cols}; }
  template <class Across>
  TRAINER_HD void apply(int64_t row, const Across& across) const {
    const Line values{scores.address(row), DType::fp32};
    const float before = largest[row];
    const float now = std::max(before, across.max([&](const auto& at) { return mask(row, at, at.load(values)); }));
    if (now > before && before > -INFINITY) {
      const Line earlier{out.address(row), DType::fp32};
      const float factor = expf(before - now);
      Across{out.cols}.each([&](const auto& at) { at.store(earlier, at.load(earlier) * factor); });
      sums[row] *= factor;
    }
    largest[row] = now;
    sums[row] += across.sum([&](const auto& at) {
      const auto weight = exp(mask(row, at, at.load(values)) - now);
      at.store(values, weight);
      return weight;
    });
  }
};

/// Replaces scores by probabilities, and the gradients of the probabilities by those of the scores.
struct SoftmaxBackward : Map {
  Tensor scores, gradients;
  CausalMask mask;
  const float* log_sums = nullptr;
  const float* expected = nullptr;  ///< each row's gradient, averaged under its probabilities

  Extent extent() const { return {scores.rows, scores.cols}; }
  template <class Cursor>
  TRAINER_HD void apply(int64_t row, const Cursor& at) const {
    const Line values{scores.address(row), DType::fp32};
    const Line gradient{gradients.address(row), DType::fp32};
    const auto probability = exp(mask(row, at, at.load(values)) - log_sums[row]);
    at.store(values, probability);
    at.store(gradient, probability * (at.load(gradient) - expected[row]));
  }
};

/// Those expected gradients are the inner products of each row of the output with its gradient.
struct ExpectGradients : PerRow {
  Tensor out, d_out;
  float* expected = nullptr;

  Extent extent() const { return {out.rows, out.cols}; }
  template <class Across>
  TRAINER_HD void apply(int64_t row, const Across& across) const {
    expected[row] = across.sum([&](const auto& at) { return at.load(line(out, row)) * at.load(line(d_out, row)); });
  }
};

/// Writes a working copy to its head's columns, each row times its factor if there are any.
struct StoreHead : Map {
  Tensor head, copy;
  const float* factors = nullptr;

  Extent extent() const { return {head.rows, head.cols}; }
  template <class Cursor>
  TRAINER_HD void apply(int64_t row, const Cursor& at) const {
    at.store(line(head, row), at.load(line(copy, row)) * (factors != nullptr ? factors[row] : 1.0F));
  }
};

using AttentionStep = std::variant<Softmax, SoftmaxBackward, ExpectGradients, StoreHead>;

}  // namespace trainer::op
