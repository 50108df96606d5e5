#include "engine/expert_load.h"

#include <utility>

namespace trainer {
namespace {

/// What turns the sum of counts times sums of probabilities into the auxiliary loss.
double normalizer(const Architecture& model, int64_t tokens) {
  const auto rows = static_cast<double>(std::max<int64_t>(tokens * model.blocks_with_experts(), 1));
  return static_cast<double>(model.mixture.experts) / (rows * rows);
}

}  // namespace

ExpertLoad::ExpertLoad(const RankPlan& rank_plan, Device& device, const Mesh& mesh, const Kernels& kernels)
    : model_(rank_plan.recipe.architecture), mesh_(mesh), kernels_(kernels) {
  if (model_.mixture.experts == 0) return;
  table_ = Tensor::dense(nullptr, DType::fp32, model_.layers + 1, 2 * model_.mixture.experts);
  memory_ = device.allocate(table_.bytes(), Tier::device);
  table_.data = memory_.get();
}

bool ExpertLoad::needs_counting_pass(const RankPlan& rank_plan) {
  const Layout& layout = rank_plan.layout;
  return rank_plan.recipe.tuning.trains && rank_plan.recipe.architecture.mixture.router_loss > 0 &&
         (layout.mesh.pipeline > 1 || rank_plan.micro_batches > layout.wave);
}

ExpertContext ExpertLoad::begin(bool counts, int64_t step_tokens) {
  ExpertContext context{.group = &mesh_.expert_holders()};
  is_counting_ = counts && table_;
  if (is_counting_) {
    kernels_.zero(table_);
    context.load = table_;
  }
  if (const Mixture& mixture = model_.mixture; mixture.router_loss > 0) {
    context.counts = table_.row_range({model_.layers, table_.rows}).col_range({0, mixture.experts});
    context.balance = static_cast<float>(mixture.router_loss * normalizer(model_, step_tokens));
  }
  return context;
}

void ExpertLoad::sum() {
  if (!std::exchange(is_counting_, false)) return;
  const Tensor blocks = table_.row_range({0, model_.layers});
  mesh_.all->all_reduce(kernels_.stream(), blocks);
  kernels_.run(op::SumColumns{.d_out = blocks, .out = table_.row_range({model_.layers, table_.rows})});
}

void ExpertLoad::before_backward() {
  if (model_.mixture.router_loss > 0) sum();
}

LoadSummary ExpertLoad::summarize(std::byte* on_host, int64_t step_tokens) const {
  const Tensor table = Tensor::dense(on_host, DType::fp32, table_.rows, table_.cols);
  const int64_t experts = model_.mixture.experts;
  const double even_share =
      static_cast<double>(std::max<int64_t>(step_tokens, 1) * model_.mixture.active) / static_cast<double>(experts);
  LoadSummary summary;
  for (int64_t expert = 0; expert < experts; ++expert) {
    summary.router_loss +=
        double{table.at<float>(model_.layers, expert)} * table.at<float>(model_.layers, experts + expert);
    for (int64_t block = 0; block < model_.layers; ++block) {
      const float count = table.at<float>(block, expert);
      summary.busiest = std::max(summary.busiest, count / even_share);
      summary.unused += model_.blocks[block].has_experts && count == 0 ? 1 : 0;
    }
  }
  summary.router_loss *= normalizer(model_, step_tokens);
  summary.unused /= static_cast<double>(experts * model_.blocks_with_experts());
  return summary;
}

}  // namespace trainer
