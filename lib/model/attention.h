#pragma once

#include <array>

#include "model/normalizer.h"

/// What lies between a block's two projections. Each reads its columns of the first projection's result, and writes its
/// columns of the second's input.
namespace trainer {

struct SelfAttention {
  /// What the forward pass keeps beside its input and output.
  struct Saved {
    Tensor log_sums;
    Tensor qk;  ///< Q and K as attention reads them: a part of the input, unless they are normed
    Tensor q_statistics, k_statistics;
  };

  int64_t block = 0;
  int64_t heads = 0;  ///< on this tensor rank
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t window = 0;
  bool rotates = false;
  std::array<int, 3> biases{-1, -1, -1};
  Normalizer q_norm, k_norm;

  int64_t input_width() const { return (heads + 2 * kv_heads) * head_size; }
  int64_t output_width() const { return heads * head_size; }

  Saved carve(const Pass& pass, const Tensor& qkv) const;
  /// Changes `qkv` in place; the backward pass expects it so.
  void forward(const Pass& pass, const Saved& saved, const Tensor& qkv, const Tensor& out) const;
  void backward(const Pass& pass, const Saved& saved, const Tensor& qkv, const Tensor& out, const Tensor& d_out,
                const Tensor& d_qkv) const;

 private:
  /// The columns of Q, K or V.
  Range span(int which) const;
  Attention describe(const Pass& pass, const Saved& saved, const Tensor& qkv, const Tensor& out) const;
  void rotate(const Pass& pass, const Tensor& qk, float direction, const Tensor& k_bias = {}) const;
};

}  // namespace trainer
