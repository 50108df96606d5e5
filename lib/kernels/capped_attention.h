#pragma once

#include "kernels/kernels.h"

/// Attention with a soft cap on its scores, for a back end whose kernels have none. It is GEMMs and formulas, for one
/// head and one tile of queries at a time, so memory is linear in the length, and a dry run counts it like any other
/// work. Unlike a fused kernel it moves each tile's scores through memory.
namespace trainer {

int64_t capped_attention_bytes(const AttentionBackward& work);

/// Work that has no `d_out` stands for the forward pass. The keys' boundaries must be on the host.
void launch_capped_attention(const Kernels& kernels, const AttentionBackward& work);

}  // namespace trainer
