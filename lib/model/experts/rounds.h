#pragma once

#include "model/layer.h"

namespace trainer {

/// Gets the round's rows of each input, from all ranks, and writes this rank's term of each result.
using RoundWork = std::function<void(std::span<const Tensor> inputs, std::span<const Tensor> terms)>;

/// Has the ranks that split the experts work on each other's tokens, in at most `rounds` rounds of equal shares. The
/// tensors have as many rows on every rank, and a result may be absent. Each round's rows are gathered while the round
/// before is worked on, and its terms are summed during the next. Scratch that `work` takes lasts for its round.
void in_rounds(const Pass& pass, int64_t rounds, const std::vector<Tensor>& inputs, const std::vector<Tensor>& results,
               const RoundWork& work);

}  // namespace trainer
