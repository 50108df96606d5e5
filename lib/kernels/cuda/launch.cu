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

template <class Of>
__global__ void __launch_bounds__(Of::thread_limit, Of::least_blocks)
    fused(const __grid_constant__ typename Of::Kernel kernel, const __grid_constant__ Grid grid) {
  __shared__ float memory[shared_floats];
  drive<Of>(GpuBlock{memory}, kernel, grid);
}

template <class Kernel>
void launch(const Kernel& kernel, Cursors allowed, cudaStream_t stream) {
  choose_instance(kernel, allowed, [&]<class Of>(Of /*instance*/, const Grid& grid) {
    fused<Of><<<static_cast<unsigned>(grid.blocks), grid.threads, 0, stream>>>(kernel, grid);
  });
  check_cuda(cudaGetLastError(), "launch a kernel");
}

void run(const Op& op, Cursors allowed, void* stream) {
  std::visit([&](const auto& kernel) { launch(kernel, allowed, static_cast<cudaStream_t>(stream)); }, op);
}

}  // namespace

void run(const Op& op, void* stream) { run(op, Cursors::typed, stream); }
void run_untyped(const Op& op, void* stream) { run(op, Cursors::general, stream); }

}  // namespace trainer::cuda
