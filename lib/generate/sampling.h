#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

namespace trainer {

/// The steps are Transformers', in its order.
struct Sampling {
  double repetition_penalty = 1;  ///< moves the logits of the text's own tokens down by this factor
  double temperature = 0;         ///< 0 takes the likeliest token
  int64_t top_k = 0;              ///< only so many of the likeliest tokens are drawn from; 0: all
  double top_p = 1;               ///< of those, only the fewest likeliest whose probabilities sum to this
  double min_p = 0;               ///< of those, only the ones with this share of the likeliest's probability
  uint64_t seed = 0;
};

/// What the user has asked for.
struct SamplingFlags {
  std::optional<double> repetition_penalty, temperature;
  std::optional<int64_t> top_k;
  std::optional<double> top_p, min_p;
  uint64_t seed = 0;
};

/// A value that is out of range is an InputError that names its flag.
void check_flags(const SamplingFlags& flags);

/// Takes what the flags leave open from the text of a generation_config.json. It says which of that file's settings
/// hold, and warns of those that would change Transformers' text and are not implemented.
Sampling settle_sampling(const SamplingFlags& flags, const std::string& generation_config);

/// Where a token is drawn. Each such place has a random number of its own.
struct Draw {
  int64_t prompt = 0;             ///< its number
  int64_t position = 0;           ///< among the new tokens
  std::span<const int32_t> text;  ///< so far, with the prompt
};

/// The first of the largest. Logits that are not finite give some token.
int32_t likeliest_token(std::span<const float> logits);

/// A function of the arguments alone. It overwrites the logits. Logits that are not finite are an Error.
int32_t choose_token(std::span<float> logits, const Sampling& sampling, const Draw& draw);

}  // namespace trainer
