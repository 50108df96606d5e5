#pragma once

#include "kernels/cpu/backend.h"

namespace trainer::test {

/// What a GPU's library does with a batch, on the CPU.
inline void multiply_batch(const BatchedProduct& batch) {
  for (int64_t i = 0; i < batch.addresses.cols; ++i) {
    Product product = batch.shape;
    product.left.matrix.data = batch.addresses.at<std::byte*>(0, i);
    product.right.matrix.data = batch.addresses.at<std::byte*>(1, i);
    product.out.data = batch.addresses.at<std::byte*>(2, i);
    cpu::multiply(product);
  }
}

}  // namespace trainer::test
