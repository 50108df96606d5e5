#pragma once

#include "device/stream.h"
#include "kernels/grouped_gemm.h"

/// What each kind of kernel costs, for the forecast and the profile.
namespace trainer {

Effort effort_of(const Op& op);
Effort effort_of(const Gemm& gemm);
Effort effort_of(const GroupedGemm& grouped);
Effort effort_of(const Attention& attention);
Effort effort_of(const AttentionBackward& attention);

}  // namespace trainer
