#pragma once

#include "config/run_config.h"
#include "plan/blueprint.h"
#include "plan/hardware.h"

/// From a config to a recipe and a layout. Each function writes what it works out back into the config.
namespace trainer {

Recipe settle_recipe(RunConfig& config, const Architecture& architecture, const Hardware& hardware, bool trains);

/// The fastest layout that the config allows and the memory holds. If there is none, a SettingError with the nearest
/// settings that do fit.
Layout settle_layout(RunConfig& config, const Recipe& recipe, const Hardware& hardware);

/// The ranks that see different data. Refuses tensor and pipeline degrees that don't fit the ranks or their hosts.
int data_ranks(const ParallelConfig& parallel, const Hardware& hardware);

/// For a config that leaves no part of the layout open.
Layout layout_of(const RunConfig& config, const Recipe& recipe, const Hardware& hardware);

}  // namespace trainer
