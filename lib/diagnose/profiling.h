#pragma once

#include "base/files.h"
#include "comm/ranks.h"
#include "device/profiler.h"
#include "planner/hardware.h"
#include "schedule/rank_plan.h"

namespace trainer {

/// Which of the steps that a process takes is profiled. The first two set up libraries and graphs.
constexpr int64_t profiled_step = 3;

/// Times what `queue` queues. The ranks start together, each with nothing left to do. Collective.
Profile profile_together(Profiler& profiler, const Ranks& ranks, const std::function<void()>& queue);

/// Where the time went: this rank's tables, and a line for each rank. Collective.
std::string profile_report(const Profile& profile, const Ranks& ranks, int64_t step);

/// Times the step that `queue` queues, writes all ranks' trace to profile.json in `folder`, and logs where the time
/// went. Collective.
void profile_step(Profiler& profiler, const Ranks& ranks, const fs::path& folder, int64_t step,
                  const std::function<void()>& queue);

/// The same tables for a dry run of the first rank's step with full sequences: counted work, and estimated times.
std::string dry_run_profile(const Recipe& recipe, const Layout& layout, const Hardware& hardware);

}  // namespace trainer
