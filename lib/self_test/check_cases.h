#pragma once

#include <array>

#include "self_test/check_bench.h"

/// What the self-tests run. A case queues the same kernels on any bench.
namespace trainer::check {

struct Case {
  const char* name;
  void (*run)(Bench& bench);
};

/// The fused kernels that have instances for one type on a GPU, and the others.
extern const std::array<Case, 4> typed_cases;
extern const std::array<Case, 9> untyped_cases;
extern const Case gemm_case, batched_gemm_case, attention_case;
extern const Case fp8_cast_case, fp8_gemm_case, fast_accumulation_case;

}  // namespace trainer::check
