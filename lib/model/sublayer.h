#pragma once

#include <memory>

#include "model/linear.h"
#include "model/mixer.h"
#include "model/normalizer.h"

namespace trainer {

/// y = x + scale * dropout(exit_norm(out(mix(in(norm(x)))))), where mix is attention, an MLP, or both side by side, and
/// either norm may be missing. A serial block is two
/// sublayers, and a parallel-residual block one. Where that one is cut in two so that less is gathered at once, the
/// first half passes on two planes, its input and its result, and the second adds to the result what it makes of the
/// input.
///
/// Under tensor parallelism a rank normalizes its own tokens, and the result is gathered. Two norms of one input share
/// that work and that gather, and each applies its parameters afterwards.
class Sublayer : public Layer {
 public:
  /// A norm with the projection that reads it.
  struct Entry {
    Normalizer norm;
    Linear projection;
  };

  void forward(const Pass& pass, const Tensor& x, const Tensor& y) const override;
  void backward(const Pass& pass, const Tensor& x, const Tensor& d_y, const Tensor& d_x) const override;
  std::vector<const Linear*> projections() const override;

  template <class Kind>
  Kind& add_mixer() {
    return static_cast<Kind&>(*mixers.emplace_back(std::make_unique<Kind>()));
  }

  int input_planes = 1;
  std::vector<Entry> entries;
  std::vector<std::unique_ptr<Mixer>> mixers;  ///< one for each entry, or all behind a single entry
  Linear exit{.way = Linear::Way::narrows};
  std::array<int, 2> exit_biases{-1, -1};
  Normalizer exit_norm;
  float scale = 1;
  float dropout = 0;
  uint64_t dropout_site = 0;

 private:
  struct Activations;
  Activations carve(const Pass& pass, bool is_forward) const;
  Range columns_of(size_t entry) const;
  bool shares_norm(const Pass& pass) const { return entries.size() == 2 && pass.splits_tokens(); }
  /// Those that run on this rank's own tokens.
  std::vector<Normalizer> own_norms(const Pass& pass) const;
  Pass::Arrivals start_norms(const Pass& pass, const Activations& a, const Tensor& input, const op::Combine& sum) const;
  LinearInput finish_norm(const Pass& pass, const Activations& a, size_t entry, Range rows) const;
  void fill_mixed(const Pass& pass, const Activations& a, float* amax) const;
  void finish_update(const Pass& pass, const Activations& a, op::Combine finish) const;
  Tensor backward_to_update(const Pass& pass, const Activations& a, const Tensor& d_result) const;
  Tensor backward_to_projected(const Pass& pass, const Activations& a, const Tensor& d_mixed) const;
  /// The gradients of the results of `own_norms`, where `needed`.
  std::array<Tensor, 2> backward_to_normed(const Pass& pass, const Activations& a, const Tensor& d_projected,
                                           bool needed) const;
};

}  // namespace trainer
