#pragma once

#include "comm/group.h"

namespace trainer {

/// What the layers of experts share in a step.
struct ExpertContext {
  Group* group = nullptr;  ///< the ranks that split each block's experts; it works on the exchange stream
  /// fp32 [blocks, 2 * experts]: how often each expert was chosen, then the sum of its probabilities. Where it is
  /// present, forward passes add this rank's own tokens to it.
  Tensor load;
  // The auxiliary loss; see op::RouteBackward.
  Tensor counts;
  float balance = 0;
};

}  // namespace trainer
