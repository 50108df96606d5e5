#pragma once

#include "model/mixer.h"
#include "model/normalizer.h"

namespace trainer {

/// Its input is Q, K and V side by side, which the forward pass changes in place.
///
/// With fewer key heads than tensor ranks, `sharers` neighbouring ranks attend with one key head. Each projects a part
/// of it, so no parameter is held twice, and they exchange the results.
struct SelfAttention : Mixer {
  int64_t block = 0;
  int64_t heads = 0;  ///< on this tensor rank
  int64_t kv_heads = 0;
  int64_t sharers = 1;
  int64_t head_size = 0;
  int64_t window = 0;
  Range rotary;                         ///< its columns of the step's rotary table; empty if nothing is rotated
  float query_scale = 0, soft_cap = 0;  ///< see Attention
  std::array<int, 3> biases{-1, -1, -1};
  /// Of Q and of K. Several norms take equal parts of the columns.
  std::array<std::vector<Normalizer>, 2> norms;
  bool norms_are_whole = false;  ///< they run over all heads of all tensor ranks

  int64_t input_width() const override { return span(2).end; }
  int64_t output_width() const override { return heads * head_size; }
  bool keeps_output() const override { return true; }
  std::vector<Tensor> carve(const Pass& pass, const Tensor& qkv) const override;
  void forward(const Pass& pass, const Activations& a, float* amax) const override;
  void backward(const Pass& pass, const Activations& a, const Tensor& d_out, const Tensor& d_qkv,
                float* amax) const override;

 private:
  struct Stages;
  /// The input's columns of Q, K or V.
  Range span(int which) const;
  int64_t normed_width() const;
  Stages stages(const Tensor& projected, const Tensor& normed, const Tensor& exchanged) const;
  Attention describe(const Pass& pass, const Activations& a, const Stages& values) const;
  void normalize(const Pass& pass, const Activations& a, const Stages& values, const Stages* gradients) const;
  void exchange(const Pass& pass, const Stages& stages, bool is_forward) const;
  void rotate(const Pass& pass, const Stages& stages, float direction, const Tensor& k_bias = {}) const;
};

}  // namespace trainer
