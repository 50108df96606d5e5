#include <cuda_runtime.h>

#include "device/cuda/cuda_device.h"
#include "kernels/cuda/cudnn_indices.h"

namespace trainer::cuda {
namespace {

constexpr int threads = 256;

template <class Kernel>
__global__ void __launch_bounds__(threads) for_each_index(const __grid_constant__ Kernel kernel) {
  const int64_t index = int64_t{blockIdx.x} * threads + threadIdx.x;
  if (index < kernel.size()) kernel.apply(index);
}

template <class Kernel>
void launch(const Kernel& kernel, cudaStream_t stream) {
  for_each_index<<<static_cast<unsigned>(ceil_div(kernel.size(), threads)), threads, 0, stream>>>(kernel);
  check_cuda(cudaGetLastError(), "launch a kernel");
}

}  // namespace

void launch_indices(const cudnn::IndexKernel& kernel, void* stream) {
  std::visit([&](const auto& each) { launch(each, static_cast<cudaStream_t>(stream)); }, kernel);
}

}  // namespace trainer::cuda
