#pragma once

#include <variant>

#include "kernels/formulas/norm.h"
#include "kernels/formulas/softmax.h"

/// The steps that only the CPU's attention has, since it takes a query's keys a block at a time.
namespace trainer::op {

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

using AttentionStep = std::variant<SoftCap, Softmax, SoftmaxBackward, DotRows, StoreHead>;

}  // namespace trainer::op
