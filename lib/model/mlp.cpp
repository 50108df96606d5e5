#include "model/mlp.h"

namespace trainer {

op::Activation Mlp::describe(const Pass& pass, const Tensor& x) const {
  return {curve, x.col_range({0, width}), pass.weight(biases[0]), factor_of(x), pass.weight(biases[1])};
}

void Mlp::forward(const Pass& pass, const Tensor& x, const Tensor& out, float* largest) const {
  pass.kernels.run(op::Activate{{}, describe(pass, x), out, largest});
}

void Mlp::backward(const Pass& pass, const Tensor& x, const Tensor& d_out, const Tensor& d_x, float* largest) const {
  pass.kernels.run(
      op::ActivateBackward{{}, describe(pass, x), d_out, d_x.col_range({0, width}), factor_of(d_x), largest});
  pass.sink.add(biases[0], op::SumColumns{.d_out = d_x.col_range({0, width})});
  pass.sink.add(biases[1], op::SumColumns{.d_out = factor_of(d_x)});
}

}  // namespace trainer
