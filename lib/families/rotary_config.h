#pragma once

#include <vector>

#include "families/families.h"
#include "families/json_config.h"

namespace trainer {

/// Rotary positions as config.json gives them, in the keys of Transformers 4 or 5.
class RotaryConfig {
 public:
  /// `sizes` holds the model's head size and context.
  RotaryConfig(const JsonConfig& config, const ConfigKeys& keys, const Architecture& sizes);

  /// One per rotated pair, rounded as Transformers rounds them.
  std::vector<float> frequencies() const;

  /// How many times the stated context the model takes: linear scaling fits that many more positions into it.
  double stretch() const { return scaling_ == Scaling::linear && factor_ > 1 ? factor_ : 1; }

  /// Replaces the settings in `config` with the keys of Transformers 4, which version 5 reads as well.
  void write(JsonConfig& config, const ConfigKeys& keys) const;

 private:
  enum class Scaling { none, linear, llama3 };

  void read_fraction(const JsonConfig& config, const JsonConfig& nested, const ConfigKeys& keys, int64_t head_size);
  void read_scaling(const JsonConfig& config, const JsonConfig& nested, int64_t context);
  float scaled(float frequency) const;

  double base_ = 10000;
  double fraction_ = 1;
  int64_t width_ = 0;  ///< the rotated values of a head
  Scaling scaling_ = Scaling::none;
  double factor_ = 1;
  double low_factor_ = 0;
  double high_factor_ = 0;
  int64_t original_context_ = 0;
};

}  // namespace trainer
