#pragma once

#include "config/run_config.h"
#include "data/dataset.h"

/// The settings that would void a private run's guarantee, each a SettingError. Any config without privacy passes.
namespace trainer {

/// Refuses what no private run can have, whatever its hardware and data.
void check_privacy(const RunConfig& config);

/// Refuses types that round the clipped gradients too coarsely. The precision is resolved.
void check_private_types(const RunConfig& config);

/// Refuses a delta or a batch size that is too large for the number of records.
void check_records(const RunConfig& config, const DataSets& data);

}  // namespace trainer
