#pragma once

#include "kernels/kernels.h"

/// Self-tests, in which a fast path proves itself against the plain one before a run relies on it. Each returns what
/// is wrong, or nothing, and catches what the fast path throws.
namespace trainer {

/// The attention of one micro-batch on one rank.
struct AttentionShape {
  DType type;
  int64_t sequences, length, heads, kv_heads, head_size;
  int64_t window = 0;  ///< of some blocks, or 0
  bool is_private = false;
  bool is_capped = false;  ///< its scores have a soft cap
};

/// What `backend` allocates meanwhile.
int64_t temporary_bytes(const Backend& backend, const AttentionShape& shape);

struct AttentionVerdict {
  std::string refusal;  ///< why the kernel takes none of the self-test's inputs
  std::string fault;
};

/// Compares `candidate` with the back end's list, forward and backward, on a few of the sequences and heads: whole and
/// cut into documents, with the window and without, as far as it supports them.
AttentionVerdict try_attention(Device& device, const Backend& backend, const AttentionBackend& candidate,
                               const AttentionShape& shape);

/// The first fault or refusal among the back end's untested kernels, which are cuDNN's.
std::string try_cudnn_attention(Device& device, const Backend& backend, const AttentionShape& shape);

/// Captures attention, a GEMM and a fused kernel, replays them on new values, and compares with plain launches.
std::string try_replay(Device& device, const Backend& backend, const AttentionShape& shape);

/// Captures one query's attention over as many keys as device memory says, replays it for several numbers of keys, and
/// compares with launches that are told the number.
std::string try_decoding(Device& device, const Backend& backend, const AttentionShape& shape);

struct AttentionSeconds {
  double whole = 0, packed = 0;
};

/// The fastest of a few forward and backward passes.
AttentionSeconds time_attention(Device& device, const Backend& backend, const AttentionShape& shape);

}  // namespace trainer
