#pragma once

#include <array>

#include "model/layer.h"

namespace trainer {

/// The activation function between an MLP's two projections.
struct Mlp {
  op::Curve curve = op::Curve::gelu_tanh;
  int64_t width = 0;  ///< on this tensor rank
  bool gated = false;
  std::array<int, 2> biases{-1, -1};  ///< of the curve's input, and of the factor

  int64_t input_width() const { return gated ? 2 * width : width; }

  /// Each raises `*largest`, unless that is null, to the greatest magnitude that it writes.
  void forward(const Pass& pass, const Tensor& x, const Tensor& out, float* largest) const;
  void backward(const Pass& pass, const Tensor& x, const Tensor& d_out, const Tensor& d_x, float* largest) const;

 private:
  op::Activation describe(const Pass& pass, const Tensor& x) const;
  Tensor factor_of(const Tensor& x) const { return gated ? x.col_range({width, 2 * width}) : Tensor{}; }
};

}  // namespace trainer
