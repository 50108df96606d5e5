#pragma once

#include "base/files.h"
#include "comm/ranks.h"
#include "device/profiler.h"
#include "plan/blueprint.h"
#include "plan/hardware.h"

namespace trainer {

/// Which of the steps that a process takes is profiled. The first two set up libraries and graphs.
constexpr int64_t profiled_step = 3;

/// Times the step that `queue` queues, writes all ranks' trace to profile.json in `folder`, and logs where the time
/// went. Collective.
void profile_step(Profiler& profiler, const Ranks& ranks, const fs::path& folder, int64_t step,
                  const std::function<void()>& queue);

/// The same tables for a rehearsal of the first rank's step with full sequences: counted work, and estimated times.
std::string rehearsed_profile(const Recipe& recipe, const Layout& layout, const Hardware& hardware);

}  // namespace trainer
