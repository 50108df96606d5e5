#pragma once

#include "train/run_folder.h"

namespace trainer {

/// Refuses to start steps that the disk could not hold the checkpoints and the result of. Collective.
void check_disk_space(const Session& session, const RunFolder& folder, Range steps);

}  // namespace trainer
