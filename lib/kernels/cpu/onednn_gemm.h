#pragma once

#include "kernels/ops.h"

namespace trainer::cpu {

/// Of bf16 operands, if `onednn_has_bf16`.
void onednn_multiply(const Gemm& gemm);
/// Whether the processor multiplies bf16 itself, and `ONEDNN_MAX_CPU_ISA` allows it.
bool onednn_has_bf16();

}  // namespace trainer::cpu
