#pragma once

#include "base/error.h"
#include "config/run_config.h"
#include "planner/forecast.h"

/// What `auto` does. It chooses among layouts only, so it never changes the result.
namespace trainer {

struct Plan {
  RunConfig config;  ///< with no part of the layout left open
  Layout layout;
  Forecast forecast;
  bool fits = false;
};

int64_t memory_limit(const RunConfig& config, const Hardware& hardware);

/// The fastest plan that the config allows and that fits; if none fits, the smallest. Every rank finds the same.
/// On several GPUs with no `memory.limit`, it leaves a margin for NCCL where it can.
Plan best_plan(const RunConfig& config, const Recipe& recipe, const Hardware& hardware);

/// Unless the plan fits, a SettingError with the nearest settings that do.
void require_fit(const Plan& plan, const Recipe& recipe, const Hardware& hardware);

/// Whether `require_fit` threw it, for want of the device's memory or the host's.
bool lacks_memory(const SettingError& error);

/// Plans that fit if the config's layout is set aside, with other tensor and pipeline degrees too, the fastest first.
std::vector<Plan> alternative_plans(const RunConfig& config, const Recipe& recipe, const Hardware& hardware);

}  // namespace trainer
