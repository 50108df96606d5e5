#pragma once

#include "kernels/kernels.h"

/// A fast path proves itself against the plain one before a run relies on it. Each trial returns what is wrong, or
/// nothing. It also catches what the fast path throws.
namespace trainer {

/// The attention of one micro-batch on one rank.
struct AttentionShape {
  DType type;
  int64_t sequences, length, heads, kv_heads, head_size;
};

/// What `backend` allocates meanwhile.
int64_t temporary_bytes(const Backend& backend, const AttentionShape& shape);

/// Compares the back end's even attention with its other, forward and backward, on a few of the sequences and heads.
std::string try_even_attention(Device& device, Backend backend, const AttentionShape& shape);

/// Captures attention, a product and a fused kernel, replays them on new values, and compares with plain launches.
std::string try_replay(Device& device, const Backend& backend, const AttentionShape& shape);

/// The seconds of the fastest of a few forward and backward passes.
double time_attention(Device& device, const Backend& backend, const AttentionShape& shape);

}  // namespace trainer
