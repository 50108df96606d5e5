#pragma once

#include "device/dry_device.h"
#include "planner/hardware.h"
#include "schedule/rank_plan.h"

namespace trainer {

/// The shares of a maker's figures that a GPU sustains, as an H100 did.
namespace sustained {
constexpr double gemm = 0.74;
constexpr double memory = 0.8;
constexpr double host_link = 0.55;  ///< while both ways are in use
constexpr double peer_link = 0.7;   ///< assumed
}  // namespace sustained

/// What one rank of this job can be expected to sustain.
Speeds speeds_of(const Hardware& hardware, DType type, const Layout& layout);

}  // namespace trainer
