#pragma once

#include "model/linear.h"
#include "model/mixers.h"

namespace trainer {

/// y = x + dropout(out(mix(in(norm(x))))), where mix is attention, an MLP, or both side by side. A serial block is two
/// branches, and a parallel-residual block one. Where that one is cut in two so that less is gathered at once, the
/// first half passes on two planes, its input and its result, and the second adds to the result what it makes of the
/// input.
class Branch : public Layer {
 public:
  /// A norm with the projection that reads it.
  struct Entry {
    Normalizer norm;
    Linear projection;
  };

  void forward(const Pass& pass, const Tensor& x, const Tensor& y) const override;
  void backward(const Pass& pass, const Tensor& x, const Tensor& d_y, const Tensor& d_x) const override;

  int input_planes = 1;
  std::vector<Entry> entries;
  SelfAttention attention;  ///< with no heads in an MLP's branch
  Mlp mlp;                  ///< of no width in attention's
  Linear exit{.way = Linear::Way::narrows};
  std::array<int, 2> exit_biases{-1, -1};
  float dropout = 0;
  uint64_t dropout_site = 0;

 private:
  struct Activations;
  Activations carve(const Pass& pass) const;
  Range columns_of(size_t entry) const;
  void fill_mixed(const Pass& pass, const Activations& a) const;
  Tensor backward_to_update(const Pass& pass, const Tensor& d_result) const;
  Tensor backward_to_projected(const Pass& pass, const Activations& a, const Tensor& d_update) const;
};

}  // namespace trainer
