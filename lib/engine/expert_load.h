#pragma once

#include "schedule/rank_plan.h"

namespace trainer {

/// How a step's tokens were spread over the experts.
struct LoadSummary {
  double router_loss =
      0;               ///< the auxiliary loss before its coefficient; an even router gives the active experts' number
  double busiest = 0;  ///< the most tokens of any block's expert, as a multiple of an even share
  double unused = 0;   ///< the share of all blocks' experts that got no token
};

/// Counts the routers' choices over a whole training step and all ranks, on the device. It does nothing for a dense
/// model.
///
/// The auxiliary loss is Transformers': experts * the sum over experts of the share of choices times the mean
/// probability, both over all of the step's tokens and blocks. Its gradient needs the counts before any backward pass.
class ExpertLoad {
 public:
  /// The arguments outlive it.
  ExpertLoad(const RankPlan& rank_plan, Device& device, const Mesh& mesh, const Kernels& kernels);

  /// Whether a step must start with a forward pass that only counts, since its own passes alternate.
  static bool needs_counting_pass(const RankPlan& rank_plan);

  /// For the layers of a program. One that `counts` starts the step's counts afresh.
  ExpertContext begin(bool counts, int64_t step_tokens);
  /// Sums the counts over the ranks, unless that is done or none were taken. Collective.
  void sum();
  /// The same, if the auxiliary loss is waiting for it.
  void before_backward();

  /// fp32, on the device; empty for a dense model.
  const Tensor& table() const { return table_; }
  /// Of a copy of that table.
  LoadSummary summarize(std::byte* on_host, int64_t step_tokens) const;

 private:
  const Architecture& model_;
  const Mesh& mesh_;
  Kernels kernels_;
  Buffer memory_;
  Tensor table_;  ///< ExpertContext::load, and a last row with the sum of the others
  bool is_counting_ = false;
};

}  // namespace trainer
