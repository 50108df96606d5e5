#pragma once

#include "privacy/noise.h"
#include "schedule/rank_plan.h"

namespace trainer {

/// How a step's gradient is made of its examples'. This rule sums them, and `make_gradient_rule` gives DP-SGD's.
class GradientRule {
 public:
  virtual ~GradientRule() = default;
  /// If not, no norm or loss of the whole step may decide anything, and gradients are written only by `flush`.
  virtual bool sums() const { return true; }
  /// A round is one run of a program that trains.
  virtual void begin_round(StepContext& /*context*/, int64_t /*step*/, std::span<const Batch> /*batches*/) {}
  virtual void end_round() {}
  /// For a layer's backward pass, which has a sink of its `own` to offer.
  virtual GradientSink& sink(GradientSink& own, int /*micro_batch*/) { return own; }
  /// Returns whether the layer's operands must live until `flush`.
  virtual bool take_norms(int /*layer*/, int /*micro_batch*/) { return true; }
  virtual void join_norms() {}
  virtual void flush(GradientSink& own, int /*layer*/, int /*micro_batch*/, const Kernels& kernels, ParamViews& views) {
    own.flush(kernels, views);
  }
  virtual void before_update(Store& /*store*/, int /*unit*/, int64_t /*step*/) {}
};

/// The recipe's. The arguments outlive it.
std::unique_ptr<GradientRule> make_gradient_rule(const RankPlan& rank_plan, Device& device, const Mesh& mesh,
                                                 const Kernels& kernels, Arena& arena, const SecretKey& secret);

}  // namespace trainer
