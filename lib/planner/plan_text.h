#pragma once

#include "planner/search.h"

/// Plans for people and for scripts.
namespace trainer {

/// "sharding: zero3, micro_batch_size: 2, recompute: full (9 blocks)"
std::string settings_text(const Plan& plan);

/// The layout, a rank's memory with bars, traffic, speed, and what dominates.
std::string summary_text(const Plan& plan, const Recipe& recipe, const Hardware& hardware);

/// A table of `alternatives`.
std::string alternatives_text(std::span<const Plan> alternatives, const Recipe& recipe);

/// What to do about a plan that does not fit.
std::string remedy_text(const Plan& plan, std::span<const Plan> alternatives, const Hardware& hardware);

std::string plan_json(const Plan& plan, std::span<const Plan> alternatives, const Recipe& recipe,
                      const Hardware& hardware);

}  // namespace trainer
