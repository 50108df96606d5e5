#pragma once

#include "schedule/program.h"

namespace trainer {

/// One stage's passes over its layers, with the sends and receives between them, but nothing on units yet.
Program schedule_passes(const StageMap& stage_map, const ScheduleOptions& schedule_options, int stage);

/// The share of a step in which the average stage waits, if forward, backward and weight gradient cost the same.
double idle_share(const StageMap& stage_map, const ScheduleOptions& schedule_options);

}  // namespace trainer
