#pragma once

#include "kernels/cpu/backend.h"

namespace trainer::test {

/// What a GPU's library does with a batch, on the CPU.
inline void multiply_batch(const BatchedGemm& batch) {
  for (int64_t i = 0; i < batch.addresses.cols; ++i) {
    Gemm gemm = batch.shape;
    gemm.left.matrix.data = batch.addresses.at<std::byte*>(0, i);
    gemm.right.matrix.data = batch.addresses.at<std::byte*>(1, i);
    gemm.out.data = batch.addresses.at<std::byte*>(2, i);
    cpu::multiply(gemm);
  }
}

}  // namespace trainer::test
