#include "model/mixers/mlp.h"

namespace trainer {

op::Activation Mlp::describe(const Pass& pass, const Tensor& x) const {
  return {curve, x.col_range({0, width}), pass.weight(biases[0]), factor_of(x), pass.weight(biases[1])};
}

void Mlp::forward(const Pass& pass, const Activations& a, float* amax) const {
  pass.kernels.run(op::Activate{{}, describe(pass, a.in), a.out, amax});
}

void Mlp::backward(const Pass& pass, const Activations& a, const Tensor& d_out, const Tensor& d_in, float* amax) const {
  // 768 threads on each of 128 multiprocessors, with 8 columns each.
  const op::ColumnSums sums = pass.room_for_sums(biases, {d_in.rows, width}, 3 << 18);
  const std::array gradients{d_in.col_range({0, width}), factor_of(d_in)};
  pass.kernels.run(op::ActivateBackward{{}, describe(pass, a.in), d_out, gradients[0], gradients[1], amax, sums});
  for (size_t i = 0; i < biases.size(); ++i)
    pass.sink.add(biases[i], op::SumColumns{.d_out = sums.of[i] ? sums.of[i] : gradients[i]});
}

}  // namespace trainer
