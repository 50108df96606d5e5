#pragma once

#include "kernels/formulas/soft_cap.h"

/// The steps between attention's GEMMs, on an fp32 tile of [queries, keys] scores.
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

/// For a tile that has all of its queries' keys. It overwrites the scores.
struct CappedSoftmax : PerRow {
  Tensor scores, probabilities;
  CausalMask mask;
  float cap = 0;
  float* log_sums = nullptr;

  Extent extent() const { return {scores.rows, scores.cols}; }
  template <class Across>
  TRAINER_HD void apply(int64_t row, const Across& across) const {
    const FloatLine values = floats(scores, row);
    const float largest = across.max([&](const auto& at) {
      const auto score = mask(row, at, capped(at.load(values), cap));
      at.store(values, score);
      return score;
    });
    const float log_sum = largest + logf(across.sum([&](const auto& at) { return exp(at.load(values) - largest); }));
    across.each([&](const auto& at) { at.store(line(probabilities, row), exp(at.load(values) - log_sum)); });
    if (across.leads()) log_sums[row] = log_sum;
  }
};

/// From the scores before their cap, and the gradients of the probabilities. The results may take their places.
struct SoftmaxBackward : Map {
  Tensor scores, gradients;
  Tensor probabilities, d_scores;
  CausalMask mask;
  float cap = 0;
  const float* log_sums = nullptr;
  const float* expected = nullptr;  ///< each row's gradient, averaged under its probabilities

  Extent extent() const { return {scores.rows, scores.cols}; }
  template <class Cursor>
  TRAINER_HD void apply(int64_t row, const Cursor& at) const {
    const auto score = capped(at.load(floats(scores, row)), cap);
    const auto probability = exp(mask(row, at, score) - log_sums[row]);
    const auto gradient = probability * (at.load(floats(gradients, row)) - expected[row]);
    at.store(line(probabilities, row), probability);
    at.store(line(d_scores, row), gradient * slope_of_capped(score, cap));
  }
};

}  // namespace trainer::op
