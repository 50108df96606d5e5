#include "model/loss.h"

#include "base/error.h"
#include "model/mixers/context.h"

namespace trainer {
namespace {

/// Every tensor rank has all cross-entropies, so one adds them up.
void add_rows(const Pass& pass, const Tensor& x, double* out, bool by_row) {
  if (pass.tensor_group.rank() == 0) pass.kernels.run(op::Sum{.x = x, .out = out, .by_row = by_row});
}

class CrossEntropy final : public Loss {
 public:
  bool weighs_labels() const override { return false; }
  void take(const Pass& pass, const Tensor& cross_entropies, const Tensor& /*weights*/) const override {
    add_rows(pass, cross_entropies, &pass.step.state->loss_sum, false);
  }
};

/// DPO and ORPO.
class PairLoss final : public Loss {
 public:
  explicit PairLoss(const PreferenceConfig& config) : config_(config) {}

  bool weighs_labels() const override { return true; }
  void take(const Pass& pass, const Tensor& cross_entropies, const Tensor& weights) const override {
    const Batch::Pairs& pairs = pass.batch.pairs;
    ensure(pairs.count() > 0 || cross_entropies.rows == 0, "a preference loss is given pairs");
    const Tensor sums = pass.scratch.take(DType::fp64, op::spans_of_a_pair * pairs.count(), 2);
    const Tensor figures = pass.scratch.take(DType::fp32, 1 + op::pair_figures, pairs.count());
    pass.kernels.run(op::SumSpans{{}, cross_entropies, pairs.spans, sums});
    sum_over_context(pass, sums);
    pass.kernels.run(op::WeighPairs{.sums = sums,
                                    .starts = pairs.spans,
                                    .reference = config_.has_reference() ? pairs.reference : Tensor{},
                                    .beta = config_.beta,
                                    .scores = pairs.scores,
                                    .figures = figures,
                                    .weights = weights});
    if (pass.context_group.rank() > 0) return;
    add_rows(pass, figures.row_range({0, 1}), &pass.step.state->loss_sum, false);
    add_rows(pass, figures.row_range({1, figures.rows}), pass.step.state->pair_sums, true);
  }

 private:
  PreferenceConfig config_;
};

}  // namespace

std::unique_ptr<Loss> make_loss(const std::optional<PreferenceConfig>& preference) {
  if (preference) return std::make_unique<PairLoss>(*preference);
  return std::make_unique<CrossEntropy>();
}

}  // namespace trainer
