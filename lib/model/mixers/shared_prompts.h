#pragma once

#include "model/layer.h"

namespace trainer {

/// Calls `attend` with the work, which has no `d_out` for a forward pass. A pair's prompt has one set of rows in a
/// batch, but attention kernels want each sequence's keys together. So with pairs the call gets copies of K and V in
/// which the prompt comes before each side, and the gradients of its two copies are summed afterwards.
void with_shared_prompts(const Pass& pass, const AttentionBackward& work,
                         const std::function<void(const AttentionBackward&)>& attend);

}  // namespace trainer
