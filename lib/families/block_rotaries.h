#pragma once

#include "families/families.h"

/// Rotary settings for each kind of block. Most families have one kind; see `Family::windowed_rotary`. There a
/// top-level `rope_scaling` holds for the blocks without a window.
namespace trainer {

/// Fills `rotaries`, points each block at its own, and stretches the context. The windows must have been read.
void read_rotaries(const JsonConfig& config, const Family& family, Architecture& model);

/// Rewrites the settings in keys that Transformers 4 and 5 both read.
void write_rotaries(JsonConfig& config, const Family& family, const Architecture& model);

}  // namespace trainer
