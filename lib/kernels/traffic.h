#pragma once

#include "kernels/ops.h"

namespace trainer {

/// The bytes that a fused kernel reads and writes. A row that it reads twice counts once, since a cache still holds it.
int64_t traffic_of(const Op& op);

}  // namespace trainer
