#pragma once

#include "model/layer.h"

namespace trainer {

/// A projection to a few logits, which stay in fp32. It is never quantised, and has no adapter.
struct Gate {
  int weight = -1;

  void forward(const Pass& pass, const Tensor& x, const Tensor& logits) const {
    pass.kernels.multiply({logits, {x}, transposed(pass.weight(weight))});
  }
  /// Adds to `d_x`, if that is present. `d_logits` has the step's type.
  void backward(const Pass& pass, const Tensor& x, const Tensor& d_logits, const Tensor& d_x) const {
    pass.sink.add(weight, GradientSink::Outer{d_logits, x});
    if (d_x) pass.kernels.multiply({d_x, {d_logits}, {pass.weight(weight)}, true});
  }
};

/// Chooses the experts of this rank's own tokens. Rows that only fill a tensor up go to none, and are not counted.
struct Router {
  struct Saved {
    Tensor probabilities;  ///< a row for each true token
    op::Choices choices;
  };

  Gate gate;
  int64_t experts = 0;
  int64_t active = 0;
  bool renormalises = false;

  Saved take_saved(const Pass& pass, int64_t rows) const;
  void forward(const Pass& pass, const Tensor& x, const Saved& saved) const;
  /// Adds the choices to the block's row of the step's load, if that is wanted.
  void count(const Pass& pass, const Saved& saved, int64_t block) const;
  /// Adds to `d_x`, if that is present.
  void backward(const Pass& pass, const Tensor& x, const Saved& saved, const Tensor& d_weights,
                const Tensor& d_x) const;
};

}  // namespace trainer
