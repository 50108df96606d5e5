#pragma once

#include "kernels/attention_indices.h"

namespace trainer::cuda {

void launch_indices(const cudnn::IndexKernel& kernel, void* stream);

}  // namespace trainer::cuda
