// CUTLASS's grouped kernel reads each GEMM's sizes and addresses from device memory, and sums into fp32 results.
// LibTorch's does neither on most GPUs.

#include <cuda_runtime.h>

// CUTLASS turns warnings into errors, and leaves them so.
#pragma GCC diagnostic push
#include <cutlass/gemm/device/gemm_grouped.h>
#include <cutlass/gemm/kernel/default_gemm_grouped.h>
#pragma GCC diagnostic pop

#include "base/error.h"
#include "device/cuda/cuda_device.h"
#include "kernels/cuda/backend.h"
#include "kernels/cuda/plain_groups.h"

namespace trainer::cuda {
namespace {

using cutlass::gemm::GemmCoord;
using cutlass::gemm::GemmShape;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

constexpr int block_threads = 256;

__global__ void multiply_packs(const __grid_constant__ GroupedGemm grouped) {
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  for (int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; index < packs_of(grouped); index += step)
    multiply_pack(grouped, index);
}

/// CUTLASS's arrays, in the workspace: for the left operands, the right ones and the results, and then the sizes.
struct Problems {
  TRAINER_HD explicit Problems(const GroupedGemm& grouped)
      : words(reinterpret_cast<int64_t*>(grouped.workspace.data)), count(grouped.groups()) {}

  template <class Element>
  TRAINER_HD Element** addresses(int matrix) const {
    return reinterpret_cast<Element**>(words + matrix * count);
  }
  TRAINER_HD int64_t* strides(int matrix) const { return words + (3 + matrix) * count; }
  TRAINER_HD GemmCoord* sizes() const { return reinterpret_cast<GemmCoord*>(words + 6 * count); }

  int64_t* words;
  int64_t count;
};
static_assert(6 * sizeof(int64_t) + sizeof(GemmCoord) <= GroupedGemm::workspace_bytes_each);

/// A block for each group. CUTLASS gets no work for one that has no rows, whose gradient is cleared here.
__global__ void describe_problems(const __grid_constant__ GroupedGemm grouped) {
  const int64_t group = blockIdx.x;
  const Gemm gemm = grouped.of(group);
  const Tensor& out = gemm.out;
  const bool is_empty = gemm.left.matrix.rows == 0;
  for (int64_t row = 0; is_empty && !gemm.accumulate && row < out.rows; ++row) {
    for (int64_t col = threadIdx.x; col < out.cols; col += blockDim.x) out.at<float>(row, col) = 0;
  }
  if (threadIdx.x > 0) return;
  const Problems problems(grouped);
  const auto describe = [&](int index, const Tensor& matrix) {
    problems.addresses<std::byte>(index)[group] = matrix.data;
    problems.strides(index)[group] = matrix.stride;
  };
  describe(0, gemm.left.matrix);
  describe(1, gemm.right.matrix);
  describe(2, out);
  const int64_t terms = gemm.left.transposed ? gemm.left.matrix.rows : gemm.left.matrix.cols;
  problems.sizes()[group] =
      GemmCoord(is_empty ? 0 : static_cast<int>(out.rows), static_cast<int>(out.cols), static_cast<int>(terms));
}

template <class Element, class LeftLayout, class RightLayout, class Result>
void launch(const GroupedGemm& grouped, cudaStream_t stream) {
  using Epilogue = cutlass::epilogue::thread::LinearCombination<Result, 16 / sizeof(Result), float, float>;
  constexpr auto as_given = cutlass::ComplexTransform::kNone;
  constexpr int stages = 4;  // 64 KiB of shared memory, which every GPU since Ampere has
  using Kernel = typename cutlass::gemm::kernel::DefaultGemmGrouped<
      Element, LeftLayout, as_given, lanes, Element, RightLayout, as_given, lanes, Result, RowMajor, float,
      cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80, GemmShape<128, 128, 32>, GemmShape<64, 64, 32>,
      GemmShape<16, 8, 16>, Epilogue, cutlass::gemm::threadblock::GemmBatchedIdentityThreadblockSwizzle,
      stages>::GemmKernel;
  using Launcher = cutlass::gemm::device::GemmGrouped<Kernel>;

  static const int blocks = Launcher::sufficient();
  if (blocks == 0) throw Error("CUTLASS's grouped GEMM does not fit this GPU");
  const Problems problems(grouped);
  const typename Launcher::Arguments arguments(
      problems.sizes(), static_cast<int>(grouped.groups()), blocks,
      {grouped.all.scale, grouped.all.accumulate ? 1.0F : 0.0F}, problems.addresses<Element>(0),
      problems.addresses<Element>(1), problems.addresses<Result>(2), problems.addresses<Result>(2), problems.strides(0),
      problems.strides(1), problems.strides(2), problems.strides(2));
  const cutlass::Status status = Launcher()(arguments, nullptr, stream);
  if (status != cutlass::Status::kSuccess)
    throw Error("CUTLASS failed to multiply: {}", cutlass::cutlassGetStatusString(status));
}

template <class Element>
void launch(const GroupedGemm& grouped, cudaStream_t stream) {
  if (grouped.sums_rows()) return launch<Element, ColumnMajor, RowMajor, float>(grouped, stream);
  if (grouped.all.right.transposed) return launch<Element, RowMajor, ColumnMajor, Element>(grouped, stream);
  launch<Element, RowMajor, RowMajor, Element>(grouped, stream);
}

bool suits_tensor_cores(const GroupedGemm& grouped) {
  static const bool is_ampere_or_later = [] {
    int device = 0;
    int major = 0;
    check_cuda(cudaGetDevice(&device), "find the current GPU");
    check_cuda(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device), "describe the GPU");
    return major >= 8;
  }();
  const auto is_aligned = [](const Tensor& matrix) {
    return reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0 && (matrix.stride | matrix.cols) % lanes == 0;
  };
  const Gemm& all = grouped.all;
  const DType type = all.left.matrix.type;
  return is_ampere_or_later && type != DType::fp32 && (grouped.sums_rows() || all.out.type == type) &&
         is_aligned(all.left.matrix) && is_aligned(all.right.matrix) && is_aligned(all.out);
}

}  // namespace

void multiply_groups_plainly(const GroupedGemm& grouped, void* stream) {
  const auto blocks = static_cast<unsigned>(std::min<int64_t>(ceil_div(packs_of(grouped), block_threads), 65536));
  multiply_packs<<<blocks, block_threads, 0, static_cast<cudaStream_t>(stream)>>>(grouped);
  check_cuda(cudaGetLastError(), "launch a grouped GEMM");
}

void multiply_groups(const GroupedGemm& grouped, void* stream) {
  if (!suits_tensor_cores(grouped)) return multiply_groups_plainly(grouped, stream);
  auto* queue = static_cast<cudaStream_t>(stream);
  describe_problems<<<static_cast<unsigned>(grouped.groups()), block_threads, 0, queue>>>(grouped);
  check_cuda(cudaGetLastError(), "launch a grouped GEMM");
  if (grouped.all.left.matrix.type == DType::bf16) return launch<cutlass::bfloat16_t>(grouped, queue);
  launch<cutlass::half_t>(grouped, queue);
}

}  // namespace trainer::cuda
