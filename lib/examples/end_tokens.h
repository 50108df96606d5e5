#pragma once

#include <cstdint>
#include <vector>

#include "config/sections.h"
#include "text/tokenizer.h"

namespace trainer {

/// The tokens with which a model that was trained on such data ends its text: the special token, such as <|im_end|>,
/// that the template of a completion or of the assistant ends with, and then the tokenizer's EOS. It reads no row.
std::vector<int32_t> taught_end_tokens(const DataConfig& config, const Tokenizer& tokenizer);

}  // namespace trainer
