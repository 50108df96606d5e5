#pragma once

#include "families/json_config.h"
#include "families/rotary.h"

/// The kinds of `rope_scaling`, each rounded as Transformers rounds it.
namespace trainer {

constexpr const char* original_context_key = "original_max_position_embeddings";

struct UnscaledRotary {
  double base = 0;
  int64_t width = 0;
  int64_t context = 0;                      ///< as config.json states it
  std::optional<int64_t> original_context;  ///< if it stands beside the scaling, and so overrides the one within
  bool only_longrope = false;               ///< see ConfigKeys
};

struct ScaledRotary {
  Rotary rotary;
  int64_t context = 0;
  JsonConfig settings;  ///< a `rope_scaling` that says the same; empty if there is no scaling
};

ScaledRotary scale_rotary(const UnscaledRotary& plain, const JsonConfig& scaling);

/// Transformers passes over keys that the kind of scaling does not have. In a user's own setting they are mistakes.
void refuse_unknown_keys(const JsonConfig& scaling);

}  // namespace trainer
