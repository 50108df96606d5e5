#pragma once

#include <chrono>

#include "output/resuming.h"

namespace trainer {

/// Takes the resume plan's remaining steps, with their evaluations, metrics and checkpoints, on a started worker.
/// Returns the point reached, which is not the last step if train.patience ran out, a stop signal came or
/// train.time_limit has passed since `began`. Collective.
CheckpointInfo run_steps(const Run& run, Worker& worker, const RunFolder& folder, const ResumePlan& resume_plan,
                         std::chrono::steady_clock::time_point began);

}  // namespace trainer
