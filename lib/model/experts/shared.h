#pragma once

#include "model/experts/router.h"
#include "model/linear.h"

namespace trainer {

/// The expert that every token goes to, weighted by the sigmoid of a gate of its own. Every rank holds it whole, and
/// runs it on its own tokens.
struct SharedExpert {
  struct Saved {
    Tensor projected, logits;
    KeptInput of_entry, of_exit;
  };

  op::Curve curve = op::Curve::silu;
  Gate gate;
  Linear entry;
  Linear exit{.way = Linear::Way::narrows};

  explicit operator bool() const { return gate.weight >= 0; }

  Saved take_saved(const Pass& pass) const;
  /// Adds to `y`. With `y` absent it only fills `saved`.
  void forward(const Pass& pass, const Tensor& x, const Saved& saved, const Tensor& y) const;
  /// Adds to `d_x`, if that is present.
  void backward(const Pass& pass, const Tensor& x, const Saved& saved, const Tensor& d_y, const Tensor& d_x) const;

 private:
  op::WeightedActivation activation(const Saved& saved) const;
  Tensor mix(const Pass& pass, const Saved& saved) const;
};

}  // namespace trainer
