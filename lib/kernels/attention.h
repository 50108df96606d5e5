#pragma once

#include <cmath>

#include "device/tensor.h"

namespace trainer {

/// Where each sequence begins among the rows, and where the last ends: int32 [1, sequences + 1], in both memories.
struct Boundaries {
  Tensor on_device;
  const int32_t* on_host = nullptr;
  int64_t longest = 0;
  /// A KV cache has unused rows after each sequence. The sequences' sizes then follow those words, in both memories.
  bool has_gaps = false;

  int64_t count() const { return on_device.cols - 1; }
  int64_t words() const { return on_device.cols + (has_gaps ? count() : 0); }
  Range operator[](int64_t sequence) const {
    const int32_t begin = on_host[sequence];
    return {begin, has_gaps ? begin + on_host[on_device.cols + sequence] : on_host[sequence + 1]};
  }
};

/// Causal attention within each sequence. Where a sequence has more keys than queries, the queries are its last tokens.
/// In decoding, `keys` may have no copy on the host: the device then says how many count, and `longest` is the most
/// that a sequence has room for.
struct Attention {
  Tensor q, k, v;   ///< [tokens, heads * head_size]; K and V may have fewer heads
  Tensor out;       ///< like q
  Tensor log_sums;  ///< fp32 [heads, tokens]
  Boundaries queries, keys;
  int64_t head_size = 0;
  int64_t window = 0;     ///< the most keys that a query sees; 0: all
  Tensor workspace;       ///< uint8 [1, Kernels::workspace_bytes]
  float query_scale = 0;  ///< 0: one over the root of the head size
  float soft_cap = 0;     ///< of the scaled scores; 0: none

  int64_t heads() const { return q.cols / head_size; }
  int64_t kv_heads() const { return k.cols / head_size; }
  float scale() const { return query_scale != 0 ? query_scale : 1 / std::sqrt(static_cast<float>(head_size)); }
};

struct AttentionBackward {
  Attention forward;
  Tensor d_out, d_q, d_k, d_v;
};

}  // namespace trainer
