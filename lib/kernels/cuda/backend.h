#pragma once

#include "kernels/attention_calls.h"
#include "kernels/grouped_gemm.h"

/// The GPU's kernels. GEMMs and attention use LibTorch's current stream.
namespace trainer::cuda {

void run(const Op& op, void* stream);
/// With the general instance of every kernel.
void run_untyped(const Op& op, void* stream);
void multiply(const Gemm& gemm);
void multiply_batch(const BatchedGemm& batch);
/// With CUTLASS, where the GPU, the type and the alignment allow.
void multiply_groups(const GroupedGemm& grouped, void* stream);
void multiply_groups_plainly(const GroupedGemm& grouped, void* stream);

extern const cudnn::Library cudnn_library;
AttentionBackend flash_attention();
AttentionBackend efficient_attention();

}  // namespace trainer::cuda
