#pragma once

#include "self_test/check_cases.h"

/// The self-tests' cases for mixtures of experts.
namespace trainer::check {

extern const Case experts_case, grouped_gemm_case;

}  // namespace trainer::check
