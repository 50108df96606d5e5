#pragma once

#include <memory>

#include "device/device.h"

namespace trainer {

/// Opens GPU `local_rank` modulo the number of visible GPUs, and makes it current on the calling thread.
std::unique_ptr<Device> open_cuda(int local_rank);

/// Throws unless `status`, a cudaError_t, is success.
void check_cuda(int status, const char* action);

}  // namespace trainer
