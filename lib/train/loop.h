#pragma once

#include <chrono>

#include "train/resuming.h"

namespace trainer {

/// Takes the course's remaining steps, with their evaluations, metrics and checkpoints, on a started session. Returns
/// the point reached, which is not the last step if a stop signal came or train.time_limit has passed since `began`.
/// Collective.
CheckpointInfo run_steps(Session& session, const RunFolder& folder, const Course& course,
                         std::chrono::steady_clock::time_point began);

}  // namespace trainer
