#pragma once

#include "kernels/ops.h"

namespace trainer::test {

/// Runs the GPU's drivers with a host thread for each thread of a block, in the grid that a GPU would get.
void run_on_host_threads(const Op& op, void* stream);

}  // namespace trainer::test
