#pragma once

#include "model/experts/stacked_linear.h"

namespace trainer {

/// The experts that tokens are routed to: gated MLPs, of which this rank holds a run.
///
/// The host never learns a router's choices, so every buffer and message has a size that holds for any of them. Ranks
/// that split the experts show each other all their tokens, and sum their results. They do that in so many rounds that
/// one round needs the rows of one rank's own tokens, even if all of its choices are one rank's experts. Nothing of a
/// round is kept, so their backward pass repeats the first projection.
struct RoutedExperts {
  int64_t experts = 0;  ///< over all ranks
  int64_t active = 0;
  Range own;
  int64_t width = 0;
  op::Curve curve = op::Curve::silu;
  StackedLinear gate_up, down;

  /// Room for what `forward` keeps; absent where the experts are split.
  Tensor take_kept(const Pass& pass) const;

  /// y = the weighted sum of each token's experts. With `y` absent it only fills `kept`. Where the experts are split,
  /// the tensors have as many rows on every rank.
  void forward(const Pass& pass, const Tensor& x, const op::Choices& choices, const Tensor& kept,
               const Tensor& y) const;
  /// `d_weights` is fp32 [tokens, active]. `d_x` may be absent.
  void backward(const Pass& pass, const Tensor& x, const op::Choices& choices, const Tensor& kept, const Tensor& d_y,
                const Tensor& d_x, const Tensor& d_weights) const;

 private:
  class Round;
  int64_t rounds(const Pass& pass) const;
};

/// The activation function of `projected`, which has the gate's columns and then the others.
inline op::Activation gated(op::Curve curve, const Tensor& projected) {
  const int64_t width = projected.cols / 2;
  return {.curve = curve, .x = projected.col_range({0, width}), .up = projected.col_range({width, 2 * width})};
}

}  // namespace trainer
