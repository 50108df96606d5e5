#pragma once

#include "config/run_config.h"
#include "planner/hardware.h"
#include "schedule/rank_plan.h"

/// From a config to a recipe and a layout.
namespace trainer {

/// Fills in the device, the precision, the batch size and the sequence length of `config`, if they are open.
Recipe resolve_recipe(RunConfig& config, const Architecture& architecture, const Hardware& hardware, bool trains);

/// The ranks that hold the same weights, context ranks included. Refuses tensor and pipeline degrees that don't fit the
/// ranks or their hosts.
int data_ranks(const ParallelConfig& parallel, const Hardware& hardware);

/// The values of `parallel.context` that the heads and those ranks allow, in order.
std::vector<int> context_choices(const ParallelConfig& parallel, const Architecture& model, const Hardware& hardware);

/// How many groups of ranks see different sequences. Refuses any other context degree.
int data_groups(const ParallelConfig& parallel, const Architecture& model, const Hardware& hardware);

/// What `memory.mlp_chunk: auto` means where a rank has so many tokens of a sequence.
int64_t usual_mlp_chunk(int64_t tokens, DeviceKind kind);

/// Where `memory.logits: auto` starts. Runs that recorded no value for it had this one.
int64_t least_logit_bytes(DeviceKind kind);

/// For a config that leaves no part of the layout open.
Layout layout_of(const RunConfig& config, const Recipe& recipe, const Hardware& hardware);

}  // namespace trainer
