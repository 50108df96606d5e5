#pragma once

#include "kernels/kernels.h"

namespace trainer {

/// Slow and plain, for host memory: what `check_kernels` compares with.
Backend reference_backend();

}  // namespace trainer
