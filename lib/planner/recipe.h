#pragma once

#include "config/run_config.h"
#include "planner/hardware.h"
#include "schedule/rank_plan.h"

/// From a config to a recipe and a layout.
namespace trainer {

/// Fills in the device, the precision, the batch size and the sequence length of `config`, if they are open.
Recipe resolve_recipe(RunConfig& config, const Architecture& architecture, const Hardware& hardware, bool trains);

/// The ranks that see different data. Refuses tensor and pipeline degrees that don't fit the ranks or their hosts.
int data_ranks(const ParallelConfig& parallel, const Hardware& hardware);

/// Where `memory.logits: auto` starts. Runs that recorded no value for it had this one.
int64_t least_logit_bytes(DeviceKind kind);

/// For a config that leaves no part of the layout open.
Layout layout_of(const RunConfig& config, const Recipe& recipe, const Hardware& hardware);

}  // namespace trainer
