#pragma once

#include "model/layer.h"

namespace trainer {

/// What lies between a sublayer's two projections: attention, or an MLP's activation function. It reads its columns of
/// the first projection's result, and writes its columns of the second's input.
class Mixer {
 public:
  struct Activations {
    Tensor in, out;
    std::vector<Tensor> saved;  ///< what `carve` returned
  };

  virtual ~Mixer() = default;
  virtual int64_t input_width() const = 0;  ///< on this tensor rank
  virtual int64_t output_width() const = 0;
  /// Whether the output is always kept. If not, the forward pass may run again for it, and must not change the input.
  virtual bool keeps_output() const { return false; }
  /// Takes room in `pass.saved` for whatever else the backward pass reads.
  virtual std::vector<Tensor> carve(const Pass& /*pass*/, const Tensor& /*in*/) const { return {}; }

  /// Each raises `*amax`, unless that is null, to the greatest magnitude that it writes. Where the output is kept, the
  /// forward pass is given null.
  virtual void forward(const Pass& pass, const Activations& a, float* amax) const = 0;
  virtual void backward(const Pass& pass, const Activations& a, const Tensor& d_out, const Tensor& d_in,
                        float* amax) const = 0;
};

}  // namespace trainer
