#pragma once

#include "comm/ranks.h"
#include "device/replayer.h"
#include "schedule/rank_plan.h"
#include "self_test/attention_checks.h"

namespace trainer {

AttentionShape attention_shape(const Recipe& recipe, const Layout& layout);

/// The back end's untested attention kernels are cuDNN's. It is chosen if one of them passes its self-test on every
/// rank and, unless it is `wanted` by name, they are faster on the slowest. Collective, and every rank gets the same
/// answer. The reasons are logged.
AttentionKernel choose_attention(std::optional<AttentionKernel> wanted, Device& device, const Backend& backend,
                                 const AttentionShape& shape, const Ranks& ranks);

/// The back end with those untested kernels on that pass their self-test on every rank. Collective.
Backend with_tested_attention(Device& device, const Backend& backend, const AttentionShape& shape, const Ranks& ranks);

/// On a GPU: reserves LibTorch's memory, and fills in `cuda.attention`. A command that trains nothing takes flash
/// unless told otherwise. Collective.
void resolve_attention(CudaConfig& cuda, Device& device, const Recipe& recipe, const Layout& layout,
                       const Ranks& ranks);

/// A SettingError if the recipe has fp8, and that fails its self-test on any rank. Collective.
void self_test_fp8(const Recipe& recipe, Device& device, const Backend& backend, const Ranks& ranks);

/// The back end without those of the recipe's `optional_paths` that fail their self-test on any rank. Collective.
Backend with_tested_paths(Device& device, Backend backend, const Recipe& recipe, const Ranks& ranks);

/// The back end with the resolved attention and the tested paths. On a GPU whose graphs pass their self-test, the
/// compute stream replays from now on. Collective.
Backend open_fast_paths(const CudaConfig& cuda, Device& device, const Recipe& recipe, const Layout& layout,
                        const Ranks& ranks);

/// The compute stream, if it replays and decoding steps pass their self-test; else null.
Replayer* decoding_replayer(Device& device, const Backend& backend, const AttentionShape& shape);

}  // namespace trainer
