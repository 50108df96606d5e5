#pragma once

#include <cstdint>
#include <span>

namespace trainer {

struct Sampling {
  double temperature = 0;  ///< 0 takes the likeliest token
  double top_p = 1;        ///< only the fewest likeliest tokens whose probabilities sum to this are drawn from
  uint64_t seed = 0;
};

/// The token at `position`, which is a function of the arguments alone. Logits that are not finite are an Error.
int32_t choose_token(std::span<const float> logits, const Sampling& sampling, int64_t position);

}  // namespace trainer
