#include "families/rotary_scaling.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace trainer {
namespace {

constexpr double least_factor = 1e-6;
constexpr double most_factor = 1e6;

/// Reads one `rope_scaling`, and notes what it has read in the result's settings.
class Scaler {
 public:
  Scaler(const UnscaledRotary& plain, const JsonConfig& given)
      : plain_(plain), given_(given), periods_(rotary_periods(plain.base, plain.width)) {
    for (const float period : periods_) result_.rotary.frequencies.push_back(1 / period);
    result_.context = plain.context;
  }

  ScaledRotary result() && { return std::move(result_); }

  void none() {}

  void linear() {
    const double factor = needed("factor");
    for (float& frequency : result_.rotary.frequencies) frequency /= static_cast<float>(factor);
    stretch(plain_.context, factor);
  }

  void dynamic() {
    if (plain_.width <= 2) given_.refuse("factor", "but dynamic scaling needs more than one rotated pair");
    Rotary& rotary = result_.rotary;
    rotary.dynamic_factor = needed("factor");
    rotary.longest_short = plain_.context;
    rotary.base = plain_.base;
    rotary.width = plain_.width;
    stretch(plain_.context, rotary.dynamic_factor);
  }

  void llama3() {
    const auto factor = static_cast<float>(needed("factor"));
    const double low = needed("low_freq_factor");
    const double high = needed("high_freq_factor");
    if (high < low) given_.refuse("high_freq_factor", "but must be at least low_freq_factor");
    const auto original = static_cast<double>(original_context());
    for (float& frequency : result_.rotary.frequencies) {
      // PyTorch divides a number by a tensor through the tensor's reciprocal.
      const float wavelength = 1 / frequency * static_cast<float>(2 * std::numbers::pi);
      if (wavelength >= static_cast<float>(original / low)) {
        frequency /= factor;
      } else if (wavelength >= static_cast<float>(original / high)) {
        const float blend =
            (1 / wavelength * static_cast<float>(original) - static_cast<float>(low)) / static_cast<float>(high - low);
        frequency = (1 - blend) * frequency / factor + blend * frequency;
      }
    }
  }

  void yarn() {
    const int64_t original = original_context();
    if (!given_.has("factor")) needed("factor");
    const double factor =
        wanted("factor").value_or(static_cast<double>(plain_.context) / static_cast<double>(original));
    result_.settings.set("factor", factor);
    stretch(original, factor);

    const auto magnitude = [&](double scale) { return factor <= 1 ? 1 : 0.1 * scale * std::log(factor) + 1; };
    const double own = wanted("mscale", 0).value_or(0);
    const double of_all = wanted("mscale_all_dim", 0).value_or(0);
    const double usual = own != 0 && of_all != 0 ? magnitude(own) / magnitude(of_all) : magnitude(1);
    result_.rotary.attention_factor = static_cast<float>(wanted("attention_factor").value_or(usual));

    // The pair that turns so many times within the original context.
    const auto width = static_cast<double>(plain_.width);
    const auto pair_of = [&](const char* key, double usual_turns) {
      const double turns = wanted(key, 0).value_or(0);
      const double period = static_cast<double>(original) / ((turns != 0 ? turns : usual_turns) * 2 * std::numbers::pi);
      return width * std::log(period) / (2 * std::log(plain_.base));
    };
    if (plain_.base == 1) given_.refuse("factor", "but yarn needs a rope_theta above 1");
    const bool truncates = !given_.has("truncate") || given_.flag("truncate").value_or(false);
    if (!truncates) result_.settings.set("truncate", false);
    const double fast = pair_of("beta_fast", 32);
    const double slow = pair_of("beta_slow", 1);
    const double low = std::max(truncates ? std::floor(fast) : fast, 0.0);
    double high = std::min(truncates ? std::ceil(slow) : slow, width - 1);
    if (low == high) high += 0.001;
    for (size_t i = 0; i < periods_.size(); ++i) {
      const float ramp = (static_cast<float>(i) - static_cast<float>(low)) / static_cast<float>(high - low);
      const float kept = 1 - std::clamp(ramp, 0.0F, 1.0F);
      float& frequency = result_.rotary.frequencies[i];
      frequency = 1 / (static_cast<float>(factor) * periods_[i]) * (1 - kept) + frequency * kept;
    }
  }

  void longrope() {
    const int64_t original = original_context();
    if (original == 1) given_.refuse(original_context_key, "but longrope needs at least 2");
    Rotary& rotary = result_.rotary;
    rotary.frequencies = divided_by("short_factor");
    rotary.long_frequencies = divided_by("long_factor");
    rotary.longest_short = original;
    const double factor =
        wanted("factor").value_or(static_cast<double>(plain_.context) / static_cast<double>(original));
    if (given_.is_on("factor")) stretch(original, factor);
    const double usual = factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(static_cast<double>(original)));
    rotary.attention_factor = static_cast<float>(wanted("attention_factor").value_or(usual));
  }

 private:
  std::optional<double> wanted(const char* key, double least = least_factor) {
    const std::optional<double> value = given_.number(key, least, most_factor);
    if (value) result_.settings.set(key, *value);
    return value;
  }

  double needed(const char* key) {
    const std::optional<double> value = wanted(key);
    if (!value) given_.refuse(key, "but this kind of rotary scaling needs it");
    return *value;
  }

  int64_t original_context() {
    const int64_t original = plain_.original_context
                                 ? *plain_.original_context
                                 : given_.integer(original_context_key, 1, INT32_MAX).value_or(plain_.context);
    result_.settings.set(original_context_key, original);
    return original;
  }

  std::vector<float> divided_by(const char* key) {
    const std::vector<double> factors = given_.numbers(key, least_factor, most_factor).value_or(std::vector<double>{});
    if (factors.size() != periods_.size())
      given_.refuse(key, format_text("but longrope needs a number for each of the {} rotated pairs", periods_.size()));
    result_.settings.set(key, factors);
    std::vector<float> frequencies(factors.size());
    for (size_t i = 0; i < factors.size(); ++i) frequencies[i] = 1 / (static_cast<float>(factors[i]) * periods_[i]);
    return frequencies;
  }

  void stretch(int64_t context, double factor) {
    result_.context = std::max(result_.context, static_cast<int64_t>(static_cast<double>(context) * factor));
  }

  const UnscaledRotary& plain_;
  const JsonConfig& given_;
  std::vector<float> periods_;
  ScaledRotary result_;
};

struct Kind {
  std::string name;
  void (Scaler::*apply)();
  /// Under which it is written. Before 4.43 Transformers allowed only `type`, and its Phi-3 still does.
  const char* name_key;
  std::vector<std::string> keys;
};

const std::vector<Kind>& kinds() {
  static const std::vector<Kind> all{
      {"default", &Scaler::none, nullptr, {}},
      {"linear", &Scaler::linear, "type", {"factor"}},
      {"dynamic", &Scaler::dynamic, "type", {"factor"}},
      {"llama3", &Scaler::llama3, "rope_type", {"factor", "low_freq_factor", "high_freq_factor", original_context_key}},
      {"yarn",
       &Scaler::yarn,
       "rope_type",
       {"factor", original_context_key, "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim",
        "truncate"}},
      {"longrope",
       &Scaler::longrope,
       "type",
       {"short_factor", "long_factor", "factor", original_context_key, "attention_factor"}},
  };
  return all;
}

std::string name_key_of(const JsonConfig& scaling) { return scaling.has("rope_type") ? "rope_type" : "type"; }

const Kind& kind_of(const JsonConfig& scaling, bool only_longrope) {
  const std::string key = name_key_of(scaling);
  std::string name = scaling.text(key).value_or("default");
  if (only_longrope && (name == "su" || name == "yarn") && scaling.has("long_factor")) name = "longrope";
  std::vector<std::string> known;
  for (const Kind& kind : kinds()) {
    if (only_longrope && kind.name != "default" && kind.name != "longrope") continue;
    if (kind.name == name) return kind;
    known.push_back(kind.name);
  }
  scaling.refuse(key, format_text("which is not supported; rotary scaling can be {}{}", list_of(known),
                                  only_longrope ? " in this family" : ""));
}

}  // namespace

ScaledRotary scale_rotary(const UnscaledRotary& plain, const JsonConfig& scaling) {
  const Kind& kind = kind_of(scaling, plain.only_longrope);
  Scaler scaler(plain, scaling);
  (scaler.*kind.apply)();
  ScaledRotary scaled = std::move(scaler).result();
  if (kind.name_key != nullptr) scaled.settings.set(kind.name_key, kind.name);
  return scaled;
}

void refuse_unknown_keys(const JsonConfig& scaling) {
  if (!scaling.is_on(name_key_of(scaling))) scaling.refuse("type", "but must say which kind of scaling is meant");
  const Kind& kind = kind_of(scaling, false);
  std::vector<std::string> known = kind.keys;
  known.insert(known.end(), {name_key_of(scaling), "rope_theta"});
  for (const std::string& key : scaling.keys()) {
    if (key == "type" && scaling.text(key) == kind.name) continue;
    if (std::ranges::count(known, key) == 0)
      scaling.refuse(key, format_text("but the keys of {} are {}", kind.name, list_of(known, "and")));
  }
}

}  // namespace trainer
