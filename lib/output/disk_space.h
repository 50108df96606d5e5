#pragma once

#include "output/run_folder.h"

namespace trainer {

/// Refuses to start steps that the disk could not hold the checkpoints and the result of. Where no checkpoint is
/// planned, one that would not fit gets a warning. With offloading to disk, call it again once the engine has started.
/// Collective.
void check_disk_space(const Run& run, const Worker& worker, const RunFolder& folder, Range steps);

}  // namespace trainer
