#pragma once

#include "comm/ranks.h"
#include "state/store.h"

namespace trainer {

/// The key of a private run's noise and dropout. It is never written anywhere.
using SecretKey = std::array<uint32_t, 8>;

/// A new key, by `share_secret`. Collective.
SecretKey agree_on_secret(const Ranks& ranks);

/// The randomness of private steps. An element's noise is a function of the key, the step, the tensor and the element.
/// So it is drawn once however the tensor is sharded, and ranks that hold copies of an element stay alike.
class Noise {
 public:
  Noise(const SecretKey& key, double deviation, Device& device, const Kernels& kernels);

  /// To the slice's gradient, on the compute stream.
  void add(const Slice& slice, int64_t step) const;
  Random dropout(int64_t step) const;

 private:
  op::KeyStream stream(int64_t step, uint32_t tensor) const;

  SecretKey key_;
  float deviation_;
  Kernels kernels_;
  Buffer tile_;
};

}  // namespace trainer
