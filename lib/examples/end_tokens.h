#pragma once

#include <cstdint>
#include <vector>

#include "config/sections.h"
#include "text/tokenizer.h"

namespace trainer {

/// The tokens with which a model that was trained on such data ends its text: the special tokens, such as <|im_end|>,
/// that end a completion or the assistant's turn, and then the tokenizer's EOS. It reads no row.
std::vector<int32_t> taught_end_tokens(const DataConfig& config, const Tokenizer& tokenizer,
                                       bool has_conversations = false);

}  // namespace trainer
