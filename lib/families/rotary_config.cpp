#include "families/rotary_config.h"

#include <cmath>
#include <numbers>

namespace trainer {
namespace {

constexpr double max_base = 1e15;
const std::string fraction_key = "partial_rotary_factor";
const std::string original_context_key = "original_max_position_embeddings";

double scaling_factor(const JsonConfig& nested, const std::string& key) {
  const std::optional<double> factor = nested.number(key, 1e-6, 1e6);
  if (!factor) nested.refuse(key, "but this kind of rotary scaling needs it");
  return *factor;
}

}  // namespace

RotaryConfig::RotaryConfig(const JsonConfig& config, const ConfigKeys& keys, const Architecture& sizes) {
  if (!keys.rotary_width.empty()) {
    width_ = config.integer(keys.rotary_width, 2, INT32_MAX).value_or(64);
    if (width_ % 2 != 0 || width_ > sizes.head_size) {
      config.refuse(keys.rotary_width, format_text("but must be even and at most the head size, {}", sizes.head_size));
    }
    return;
  }
  const JsonConfig nested = config.section(config.is_on("rope_scaling") ? "rope_scaling" : "rope_parameters");
  for (const char* layer_type : {"full_attention", "sliding_attention"}) {
    if (nested.has(layer_type)) nested.refuse(layer_type, "but all blocks must share their rotary settings");
  }
  base_ = config.number(keys.rotary_base, 1, max_base).value_or(keys.default_rotary_base);
  base_ = nested.number("rope_theta", 1, max_base).value_or(base_);
  read_fraction(config, nested, keys, sizes.head_size);
  read_scaling(config, nested, sizes.context);
}

void RotaryConfig::read_fraction(const JsonConfig& config, const JsonConfig& nested, const ConfigKeys& keys,
                                 int64_t head_size) {
  const bool adjustable = !keys.rotary_fraction.empty();
  const bool is_nested = nested.has(fraction_key);
  const JsonConfig& holder = is_nested ? nested : config;
  const std::string& key = adjustable && !is_nested ? keys.rotary_fraction : fraction_key;
  fraction_ = holder.number(key, 0, 1).value_or(adjustable ? keys.default_rotary_fraction : 1);
  if (!adjustable && fraction_ != 1) holder.refuse(key, "but this family rotates whole heads");
  width_ = static_cast<int64_t>(head_size * fraction_);
  if (width_ == 0) holder.refuse(key, format_text("which rotates none of a head's {} values", head_size));
  if (width_ + width_ % 2 > head_size) {
    config.refuse(keys.heads,
                  format_text("which gives heads of {} values; rotary positions need an even number", head_size));
  }
}

void RotaryConfig::read_scaling(const JsonConfig& config, const JsonConfig& nested, int64_t context) {
  const std::string key = nested.has("rope_type") ? "rope_type" : "type";
  const std::string kind = nested.text(key).value_or("default");
  if (kind == "default") return;
  if (kind != "linear" && kind != "llama3") {
    nested.refuse(key, "which is not supported; rotary scaling can be default, linear or llama3");
  }
  scaling_ = kind == "linear" ? Scaling::linear : Scaling::llama3;
  factor_ = scaling_factor(nested, "factor");
  if (scaling_ == Scaling::linear) return;
  low_factor_ = scaling_factor(nested, "low_freq_factor");
  high_factor_ = scaling_factor(nested, "high_freq_factor");
  if (high_factor_ < low_factor_) nested.refuse("high_freq_factor", "but must be at least low_freq_factor");
  const JsonConfig& holder = config.is_on(original_context_key) ? config : nested;
  original_context_ = holder.integer(original_context_key, 1, INT32_MAX).value_or(context);
}

float RotaryConfig::scaled(float frequency) const {
  const auto factor = static_cast<float>(factor_);
  if (scaling_ != Scaling::llama3) return frequency / factor;
  // PyTorch divides a number by a tensor through the tensor's reciprocal.
  const float wavelength = 1 / frequency * static_cast<float>(2 * std::numbers::pi);
  if (wavelength >= static_cast<float>(original_context_ / low_factor_)) return frequency / factor;
  if (wavelength < static_cast<float>(original_context_ / high_factor_)) return frequency;
  const float blend = (1 / wavelength * static_cast<float>(original_context_) - static_cast<float>(low_factor_)) /
                      static_cast<float>(high_factor_ - low_factor_);
  return (1 - blend) * frequency / factor + blend * frequency;
}

std::vector<float> RotaryConfig::frequencies() const {
  std::vector<float> frequencies;
  for (int64_t i = 0; i < width_; i += 2) {
    const float exponent = static_cast<float>(i) / static_cast<float>(width_);
    frequencies.push_back(scaled(1 / std::pow(static_cast<float>(base_), exponent)));
  }
  return frequencies;
}

void RotaryConfig::write(JsonConfig& config, const ConfigKeys& keys) const {
  if (!keys.rotary_width.empty()) return config.set(keys.rotary_width, width_);
  for (const char* key : {"rope_parameters", "rope_scaling", "rope_theta"}) config.erase(key);
  config.erase(fraction_key);
  config.set(keys.rotary_base, base_);
  if (!keys.rotary_fraction.empty()) config.set(keys.rotary_fraction, fraction_);
  if (scaling_ == Scaling::none) return;
  JsonConfig nested;
  nested.set("factor", factor_);
  if (scaling_ == Scaling::linear) {
    nested.set("type", "linear");  // Before 4.43 these two keys were the only ones allowed.
  } else {
    nested.set("rope_type", "llama3");
    nested.set("low_freq_factor", low_factor_);
    nested.set("high_freq_factor", high_factor_);
    nested.set(original_context_key, original_context_);
  }
  config.set("rope_scaling", nested);
}

}  // namespace trainer
