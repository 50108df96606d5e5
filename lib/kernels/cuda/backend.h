#pragma once

#include "kernels/attention_calls.h"
#include "kernels/ops.h"

/// The GPU's kernels. GEMMs and attention use LibTorch's current stream.
namespace trainer::cuda {

void run(const Op& op, void* stream);
/// With the general instance of every kernel.
void run_untyped(const Op& op, void* stream);
void multiply(const Gemm& gemm);
void multiply_batch(const BatchedGemm& batch);

extern const cudnn::Library cudnn_library;
AttentionBackend flash_attention();
AttentionBackend efficient_attention();

}  // namespace trainer::cuda
