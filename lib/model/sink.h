#pragma once

#include <span>
#include <variant>
#include <vector>

#include "kernels/kernels.h"
#include "model/param_spec.h"

namespace trainer {

/// Where the parameters are at this moment, by their number. The store keeps it current.
struct ParamViews {
  std::vector<Tensor> weights;    ///< [local rows, cols]; a vector is [1, local rows]
  std::vector<Tensor> gradients;  ///< fp32, of the same shape
  std::vector<bool> written;      ///< whether the gradient holds anything; the first contribution overwrites it
};

/// Collects the operands of parameter gradients from a backward pass, and computes them when told to: at once, or later
/// where a pipeline has a bubble to fill. The operands live, unchanged, until then. Frozen parameters are dropped here.
class GradientSink {
 public:
  /// scale * left' * right
  struct Outer {
    Tensor left, right;
    float scale = 1;
  };
  /// The sink fills in the kernels' destinations.
  using Contribution = std::variant<Outer, op::SumColumns, op::Scatter>;

  explicit GradientSink(std::span<const ParamSpec> parameters) : parameters_(parameters) {}

  /// `param` may be -1, for a parameter that the family lacks.
  bool wants(int param) const { return param >= 0 && parameters_[param].trained; }
  void add(int param, const Contribution& contribution);
  void settle(const Kernels& kernels, ParamViews& views);

 private:
  std::span<const ParamSpec> parameters_;
  std::vector<std::pair<int, Contribution>> pending_;
};

}  // namespace trainer
