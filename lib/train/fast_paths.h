#pragma once

#include "comm/ranks.h"
#include "kernels/trials.h"
#include "plan/blueprint.h"

namespace trainer {

AttentionShape attention_shape(const Recipe& recipe, const Layout& layout);

/// cuDNN is the back end's even attention. It is chosen if it passes its trial on every rank and, unless it is `wanted`
/// by name, is faster on the slowest. Collective, and every rank gets the same answer. The reason is logged.
AttentionKernel choose_attention(std::optional<AttentionKernel> wanted, Device& device, const Backend& backend,
                                 const AttentionShape& shape, const Ranks& ranks);

/// On a GPU: reserves LibTorch's memory, and fills in `cuda.attention`. A command that trains nothing takes flash
/// unless told otherwise. Collective.
void settle_attention(CudaConfig& cuda, Device& device, const Recipe& recipe, const Layout& layout, const Ranks& ranks);

/// Turns `recipe.fp8` off, with a warning, unless fp8 passes its trial on every rank. Collective.
void settle_fp8(Recipe& recipe, Device& device, const Backend& backend, const Ranks& ranks);

/// The back end with the settled attention. On a GPU whose graphs pass their trial, the compute stream replays from now
/// on. Collective.
Backend open_fast_paths(const CudaConfig& cuda, Device& device, const AttentionShape& shape, const Ranks& ranks);

}  // namespace trainer
