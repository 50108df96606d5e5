#include "model/experts/router.h"

namespace trainer {

Router::Saved Router::take_saved(const Pass& pass, int64_t rows) const {
  const Boundaries& records = pass.batch.own_records;
  const Range tokens{0, records.on_host[records.count()]};
  return {pass.saved.take(DType::fp32, rows, experts).row_range(tokens),
          {pass.saved.take(DType::fp32, rows, 2 * active)}};
}

void Router::forward(const Pass& pass, const Tensor& x, const Saved& saved) const {
  const int64_t tokens = saved.probabilities.rows;
  gate.forward(pass, x.row_range({0, tokens}), saved.probabilities);
  pass.kernels.run(op::Route{{}, saved.probabilities, saved.choices, renormalises});
  const Tensor fillers = saved.choices.table.row_range({tokens, saved.choices.table.rows});
  if (fillers.rows > 0) pass.kernels.stream().fill(fillers.data, 0xFF, fillers.bytes());
}

void Router::count(const Pass& pass, const Saved& saved, int64_t block) const {
  const Tensor load = pass.step.experts.load.row_range({block, block + 1});
  if (!load) return;
  pass.kernels.run(
      op::CountChoices{{}, saved.choices, 0, saved.choices.table.rows, load.col_range({0, experts}), true});
  pass.kernels.run(
      op::SumColumns{.d_out = saved.probabilities, .out = load.col_range({experts, 2 * experts}), .accumulate = true});
}

void Router::backward(const Pass& pass, const Tensor& x, const Saved& saved, const Tensor& d_weights,
                      const Tensor& d_x) const {
  const Range tokens{0, saved.probabilities.rows};
  const Tensor d_logits = pass.scratch.take(x.type, x.rows, experts).row_range(tokens);
  pass.kernels.run(op::RouteBackward{.probabilities = saved.probabilities,
                                     .choices = saved.choices,
                                     .d_weights = d_weights,
                                     .d_logits = d_logits,
                                     .renormalises = renormalises,
                                     .counts = pass.step.experts.counts,
                                     .balance = pass.step.experts.balance,
                                     .loss_scale = &pass.step.state->loss_scale});
  gate.backward(pass, x.row_range(tokens), d_logits, d_x.row_range(tokens));
}

}  // namespace trainer
