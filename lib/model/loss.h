#pragma once

#include <memory>

#include "config/sections.h"
#include "model/layer.h"

namespace trainer {

/// A function of the labels' cross-entropies. Its gradient is theirs, each times a weight, so the head can make it a
/// chunk of logits at a time. The step's loss is the sum over its micro-batches, times `StepContext::target_weight`.
class Loss {
 public:
  virtual ~Loss() = default;

  /// Whether the weights depend on the cross-entropies. If not, they are all 1.
  virtual bool weighs_labels() const = 0;
  /// Adds a micro-batch's loss to the step's state, and fills `weights` unless it is absent. Both are fp32 [labels, 1].
  virtual void take(const Pass& pass, const Tensor& cross_entropies, const Tensor& weights) const = 0;
};

/// Cross-entropy, unless there is a preference.
std::unique_ptr<Loss> make_loss(const std::optional<PreferenceConfig>& preference);

}  // namespace trainer
