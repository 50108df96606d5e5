#pragma once

#include "model/mixer.h"
#include "model/normalizer.h"

namespace trainer {

/// Its input is Q, K and V side by side, which the forward pass changes in place.
struct SelfAttention : Mixer {
  int64_t block = 0;
  int64_t heads = 0;  ///< on this tensor rank
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t window = 0;
  bool rotates = false;
  std::array<int, 3> biases{-1, -1, -1};
  Normalizer q_norm, k_norm;

  int64_t input_width() const override { return (heads + 2 * kv_heads) * head_size; }
  int64_t output_width() const override { return heads * head_size; }
  bool keeps_output() const override { return true; }
  std::vector<Tensor> carve(const Pass& pass, const Tensor& qkv) const override;
  void forward(const Pass& pass, const Activations& a, float* amax) const override;
  void backward(const Pass& pass, const Activations& a, const Tensor& d_out, const Tensor& d_qkv,
                float* amax) const override;

 private:
  /// The columns of Q, K or V.
  Range span(int which) const;
  Attention describe(const Pass& pass, const Activations& a) const;
  void rotate(const Pass& pass, const Tensor& qk, float direction, const Tensor& k_bias = {}) const;
};

}  // namespace trainer
