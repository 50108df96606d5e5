#include <cuda_runtime.h>

#include "device/cuda/cuda_device.h"
#include "kernels/cuda/backend.h"
#include "kernels/cuda/drivers.h"

namespace trainer::cuda {
namespace {

struct GpuBlock {
  float* memory;

  __device__ int64_t index() const { return blockIdx.x; }
  __device__ int64_t count() const { return gridDim.x; }
  __device__ int thread() const { return static_cast<int>(threadIdx.x); }
  __device__ int threads() const { return static_cast<int>(blockDim.x); }
  __device__ void barrier() const { __syncthreads(); }
  __device__ float shuffle(float value, int lane_mask) const { return __shfl_xor_sync(0xFFFFFFFFU, value, lane_mask); }
  __device__ float* shared() const { return memory; }
  __device__ void add(double* total, double value) const { atomicAdd(total, value); }
};

template <class Kernel>
__global__ void __launch_bounds__(most_threads) fused(const __grid_constant__ Kernel kernel, const op::Extent extent) {
  __shared__ float memory[shared_floats];
  drive(GpuBlock{memory}, kernel, extent);
}

template <class Kernel>
void launch(const Kernel& kernel, cudaStream_t stream) {
  const op::Extent extent = kernel.extent();
  const Grid grid = grid_for<Kernel>(extent);
  fused<<<static_cast<unsigned>(grid.blocks), grid.threads, 0, stream>>>(kernel, extent);
  check_cuda(cudaGetLastError(), "launch a kernel");
}

}  // namespace

void run(const Op& op, void* stream) {
  std::visit([&](const auto& kernel) { launch(kernel, static_cast<cudaStream_t>(stream)); }, op);
}

}  // namespace trainer::cuda
