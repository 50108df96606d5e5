#include <ATen/cuda/CUDAContextLight.h>
#include <cublas_v2.h>

#include "base/error.h"
#include "kernels/cuda/backend.h"

namespace trainer::cuda {
namespace {

cudaDataType_t type_of(const Tensor& tensor) {
  return tensor.type == DType::fp32 ? CUDA_R_32F : tensor.type == DType::bf16 ? CUDA_R_16BF : CUDA_R_16F;
}

cublasOperation_t operation_of(const Factor& factor) { return factor.transposed ? CUBLAS_OP_T : CUBLAS_OP_N; }

}  // namespace

// cuBLAS is column-major, where our matrices read as their transposes: it computes out' = right' * left'.
void multiply(const Product& product) {
  const auto& [out, left, right, accumulate, scale] = product;
  const float kept = accumulate ? 1.0F : 0.0F;
  cublasHandle_t handle = at::cuda::getCurrentCUDABlasHandle();
  cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);
  const cublasStatus_t status =
      cublasGemmEx(handle, operation_of(right), operation_of(left), static_cast<int>(out.cols),
                   static_cast<int>(out.rows), static_cast<int>(left.cols()), &scale, right.matrix.data,
                   type_of(right.matrix), static_cast<int>(right.matrix.stride), left.matrix.data, type_of(left.matrix),
                   static_cast<int>(left.matrix.stride), &kept, out.data, type_of(out), static_cast<int>(out.stride),
                   CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
  if (status != CUBLAS_STATUS_SUCCESS) {
    throw Error("cuBLAS failed to multiply [{}, {}] by [{}, {}] in {}: {}", left.rows(), left.cols(), right.rows(),
                right.cols(), name_of(left.matrix.type), cublasGetStatusString(status));
  }
}

}  // namespace trainer::cuda
