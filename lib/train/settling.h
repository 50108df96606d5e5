#pragma once

#include "config/run_config.h"
#include "train/engine.h"

/// From a config to a recipe and a layout. Each function writes what it works out back into the config.
namespace trainer {

/// What the ranks have in common: the least of each.
struct Hardware {
  DeviceKind kind = DeviceKind::cpu;
  bool has_bf16 = true;
  int ranks = 1;
  int ranks_per_host = 1;
  int64_t memory = 0;  ///< free for one rank
};

Recipe settle_recipe(RunConfig& config, const Architecture& architecture, const Hardware& hardware, bool trains);

/// The fastest layout that the config allows and the memory holds. If there is none, a SettingError with what would
/// fit.
Layout settle_layout(RunConfig& config, const Recipe& recipe, const Hardware& hardware);

}  // namespace trainer
