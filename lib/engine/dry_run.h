#pragma once

#include <algorithm>

#include "device/dry_device.h"
#include "engine/executor.h"

namespace trainer {

/// What a dry run of a rank's programs on a dry device shows.
struct Footprint {
  std::array<ArenaPlan, 4> plans;  ///< by ScheduleOptions::Goal
  StoreSizes store;
  int64_t other = 0;  ///< tables and batches
  int64_t offloaded = 0;
  Effort effort;  ///< the traffic and temporaries of one step, which takes
  double seconds = 0;

  const ArenaPlan& plan(ScheduleOptions::Goal goal) const { return plans.at(static_cast<size_t>(goal)); }
  int64_t arena() const { return std::ranges::max_element(plans, {}, &ArenaPlan::bytes)->bytes; }
};

/// Runs the training program first, if there is one; `dry_mesh` may record its communication.
Footprint dry_run(const RankPlan& rank_plan, DeviceKind kind, const Mesh& dry_mesh, const Speeds& speeds = {});

/// The bytes that a step's batches take.
int64_t batch_bytes(const RankPlan& rank_plan);

}  // namespace trainer
