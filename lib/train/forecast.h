#pragma once

#include <algorithm>

#include "device/dry_device.h"
#include "planner/hardware.h"
#include "train/executor.h"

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

/// The rank that needs the most of its device, the most host memory and disk that any needs, and the job's speed.
struct Forecast {
  int64_t weights = 0;
  int64_t gradients = 0;
  int64_t optimizer = 0;
  int64_t activations = 0;
  int64_t buffers = 0;  ///< gathered weights, whole gradients, state that is being updated, tables
  int64_t runtime = 0;  ///< an allowance for the program, its libraries and their temporaries

  int64_t host_memory = 0;  ///< offloaded, beside the above
  int64_t disk = 0;
  int64_t sent_bytes = 0;       ///< a step, to other ranks
  int64_t offloaded_bytes = 0;  ///< a step, in and out
  double seconds = 0;           ///< a step
  double idle_share = 0;        ///< of a pipeline

  int64_t peak() const { return weights + gradients + optimizer + activations + buffers + runtime; }
};

enum class Detail {
  exact,
  sampled,  ///< from the step's first few waves, for a search
};

Forecast forecast(const Recipe& recipe, const Layout& layout, const Hardware& hardware, Detail detail = Detail::exact);

}  // namespace trainer
