#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>

#include "device/tensor.h"

namespace trainer {

/// The same floating-point or int32 memory as an ATen tensor.
inline at::Tensor aten_view(const Tensor& tensor, at::Device device) {
  const at::ScalarType type = tensor.type == DType::fp32   ? at::kFloat
                              : tensor.type == DType::bf16 ? at::kBFloat16
                              : tensor.type == DType::fp16 ? at::kHalf
                                                           : at::kInt;
  return at::for_blob(tensor.data, {tensor.rows, tensor.cols})
      .strides({tensor.stride, 1})
      .options(at::TensorOptions(type).device(device))
      .target_device(device)
      .make_tensor();
}

}  // namespace trainer
