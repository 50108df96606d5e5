#pragma once

#include "model/linear.h"
#include "model/loss.h"
#include "model/normalizer.h"
#include "model/token_rows.h"

/// The model's first and last layers.
namespace trainer {

/// y = scale * dropout(tokens[id] + positions[position]). It has no input, and its backward pass reads no weights.
class Embedding : public Layer {
 public:
  struct Table {
    int weight = -1;
    int64_t first = 0;  ///< this tensor rank's first row
  };

  void forward(const Pass& pass, const Tensor& x, const Tensor& y) const override;
  void backward(const Pass& pass, const Tensor& x, const Tensor& d_y, const Tensor& d_x) const override;

  Table tokens, positions;
  float scale = 1;
  TokenRows token_rows;
  float dropout = 0;
};

/// The final norm, the logits and the loss, which is added to the step's state. Logits exist only for tokens that have
/// a target, one chunk at a time, so training calls `backward` alone, which settles each chunk's gradients as it goes.
class Head : public Layer {
 public:
  void forward(const Pass& pass, const Tensor& x, const Tensor& y) const override;
  void backward(const Pass& pass, const Tensor& x, const Tensor& d_y, const Tensor& d_x) const override;

  Normalizer norm;
  Linear projection;
  TokenRows token_rows;
  std::unique_ptr<Loss> loss;
  int bias = -1;
  float logit_scale = 1, logit_cap = 0;  ///< see op::SoftCap
  int64_t vocabulary = 0;
  int64_t first = 0;  ///< this tensor rank's first token id

 private:
  enum class Goal { loss, own_gradients, all_gradients };
  Tensor normalize(const Pass& pass, const Tensor& x, const Tensor& statistics) const;
  Tensor score(const Pass& pass, const Tensor& normed, Goal goal) const;
  void join(const Pass& pass, const op::Logits& logits, const Tensor& joined) const;
  bool trains_projection(const GradientSink& sink) const;
};

}  // namespace trainer
