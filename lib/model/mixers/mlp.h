#pragma once

#include "model/mixer.h"

namespace trainer {

/// The activation function between an MLP's two projections.
struct Mlp : Mixer {
  op::Curve curve = op::Curve::gelu_tanh;
  int64_t width = 0;  ///< on this tensor rank
  bool gated = false;
  std::array<int, 2> biases{-1, -1};  ///< of the curve's input, and of the factor

  int64_t input_width() const override { return gated ? 2 * width : width; }
  int64_t output_width() const override { return width; }
  void forward(const Pass& pass, const Activations& a, float* amax) const override;
  void backward(const Pass& pass, const Activations& a, const Tensor& d_out, const Tensor& d_in,
                float* amax) const override;

 private:
  op::Activation describe(const Pass& pass, const Tensor& x) const;
  Tensor factor_of(const Tensor& x) const { return gated ? x.col_range({width, 2 * width}) : Tensor{}; }
};

}  // namespace trainer
