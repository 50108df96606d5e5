#pragma once

#include "state/store.h"

namespace trainer {

/// The fp32 values that the optimizer keeps for each trained weight.
int moments_of(const OptimizerConfig& config);

/// The rate for step `step` of `steps`, counted from 0, as Transformers' schedules give it.
double learning_rate(const OptimizerConfig& config, int64_t step, int64_t steps);

enum class LossScale { none, dynamic };

/// Clips and applies the gradients in a store's shards. All its work goes to the compute stream.
class Optimizer {
 public:
  Optimizer(const OptimizerConfig& config, double clip_norm, LossScale scale, Device& device, const Kernels& kernels);

  /// On the device.
  op::StepState* state() const { return reinterpret_cast<op::StepState*>(memory_.get()); }
  /// Waits for the device.
  void set_state(const op::StepState& state);

  /// Clears the step's sums.
  void begin_step();
  /// Sums the loss over `all` ranks.
  void sum_loss(Group& all);
  /// Sums the loss and the squares that the stores have added up, and decides how to clip, or to skip the step.
  void clip(Group& all);
  /// `rounding` differs from step to step.
  void update(Store& store, std::span<const ParamSpec> parameters, int unit, double lr, Random rounding);

 private:
  Tensor sums() const {
    return Tensor::dense(state(), DType::fp64, 1, offsetof(op::StepState, updates) / sizeof(double));
  }

  OptimizerConfig config_;
  double clip_norm_;
  bool dynamic_scale_;
  Kernels kernels_;
  Buffer memory_;
};

}  // namespace trainer
