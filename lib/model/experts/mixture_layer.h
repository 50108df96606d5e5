#pragma once

#include "model/experts/routed.h"
#include "model/experts/shared.h"
#include "model/normalizer.h"

namespace trainer {

/// The second half of a serial block: y = x + dropout(routed(norm(x)) + shared(norm(x))). All but the routed experts
/// works on this rank's own tokens, and tensor ranks split those experts as `parallel.expert`'s ranks do.
class MixtureLayer : public Layer {
 public:
  void forward(const Pass& pass, const Tensor& x, const Tensor& y) const override;
  void backward(const Pass& pass, const Tensor& x, const Tensor& d_y, const Tensor& d_x) const override;

  Normalizer norm;
  Router router;
  RoutedExperts routed;
  SharedExpert shared;
  float dropout = 0;
  uint64_t dropout_site = 0;

 private:
  struct Activations;
  /// Takes room for them, and computes the norm.
  Activations begin(const Pass& pass, const Tensor& x) const;
};

}  // namespace trainer
