#include "model/experts/shared.h"

#include "model/experts/routed.h"

namespace trainer {
namespace {

Tensor room_like(const Pass& pass, const Tensor& tensor) {
  return pass.scratch.take(pass.step.type, tensor.rows, tensor.cols);
}

}  // namespace

SharedExpert::Saved SharedExpert::take_saved(const Pass& pass) const {
  const int64_t tokens = pass.own_tokens();
  return {pass.saved.take(pass.step.type, tokens, entry.width()), pass.saved.take(DType::fp32, tokens, 1),
          entry.take_kept(pass, pass.saved, tokens), exit.take_kept(pass, pass.saved, tokens)};
}

op::WeightedActivation SharedExpert::activation(const Saved& saved) const {
  return {.activation = gated(curve, saved.projected), .weights = saved.logits, .sigmoid = true};
}

Tensor SharedExpert::mix(const Pass& pass, const Saved& saved) const {
  const Tensor mixed = pass.scratch.take(pass.step.type, pass.own_tokens(), exit.width());
  pass.kernels.run(op::ActivateExperts{{}, activation(saved), mixed});
  return mixed;
}

void SharedExpert::forward(const Pass& pass, const Tensor& x, const Saved& saved, const Tensor& y) const {
  const Tensor& serials = pass.batch.own_serials;
  gate.forward(pass, x, saved.logits);
  entry.forward(pass, {.all = x, .kept = saved.of_entry}, serials, saved.projected);
  exit.forward(pass, {.all = mix(pass, saved), .kept = saved.of_exit}, serials, y, true);
}

void SharedExpert::backward(const Pass& pass, const Tensor& x, const Saved& saved, const Tensor& d_y,
                            const Tensor& d_x) const {
  const Tensor& serials = pass.batch.own_serials;
  const Tensor mixed = mix(pass, saved);
  const Tensor d_mixed = room_like(pass, mixed);
  exit.backward(pass, {.all = mixed, .kept = saved.of_exit}, serials, {d_y}, d_mixed);

  const Tensor d_projected = room_like(pass, saved.projected);
  const op::Activation halves = gated(curve, d_projected);
  const Tensor d_logits = pass.scratch.take(DType::fp32, x.rows, 1);
  pass.kernels.run(op::ActivateExpertsBackward{{}, activation(saved), d_mixed, halves.x, halves.up, d_logits});
  const Tensor narrow_d_logits = room_like(pass, d_logits);
  pass.kernels.copy(narrow_d_logits, d_logits);
  gate.backward(pass, x, narrow_d_logits, d_x);

  const Tensor term = d_x ? room_like(pass, d_x) : Tensor{};
  entry.backward(pass, {.all = x, .kept = saved.of_entry}, serials, {d_projected}, term);
  if (d_x) pass.kernels.add(d_x, term);
}

}  // namespace trainer
