#pragma once

#include "output/resuming.h"

namespace trainer {

enum class Outcome { finished, stopped_early };

/// Trains as the config says, from wherever its output folder has got to. A stop signal or the time limit
/// ends it early, after a checkpoint. Collective, and every rank gets the same outcome.
Outcome train(Worker& worker, const RunConfig& config, Rerun rerun, bool profiles);

}  // namespace trainer
