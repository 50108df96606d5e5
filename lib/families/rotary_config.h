#pragma once

#include "families/families.h"
#include "families/rotary_scaling.h"

namespace trainer {

/// Rotary positions as config.json gives them, in the keys of Transformers 4 or 5.
class RotaryConfig {
 public:
  /// `sizes` holds the model's head size, and the context that config.json states.
  RotaryConfig(const JsonConfig& config, const ConfigKeys& keys, const Architecture& sizes);

  const Rotary& rotary() const { return scaled_.rotary; }
  /// The longest sequence. Scaling fits more positions into the stated context.
  int64_t context() const { return scaled_.context; }

  /// Replaces the settings in `config` with the keys of Transformers 4, which version 5 reads as well. They spell out
  /// what would otherwise follow from the stated context.
  void write(JsonConfig& config, const ConfigKeys& keys) const;

 private:
  void read_fraction(const JsonConfig& config, const JsonConfig& nested, const ConfigKeys& keys, int64_t head_size);

  double base_ = 10000;
  double fraction_ = 1;
  int64_t width_ = 0;  ///< the rotated values of a head
  ScaledRotary scaled_;
};

}  // namespace trainer
