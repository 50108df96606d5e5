#pragma once

#include <span>
#include <vector>

#include "chat/answers.h"
#include "text/tokenizer.h"

namespace trainer {

/// For each label of `text`, the tokens that overlap it. `ids` are what `encoder` made of the whole text.
std::vector<Range> labelled_tokens(const LabelledText& text, std::span<const int32_t> ids, const Tokenizer& tokenizer,
                                   Tokenizer::Encoder& encoder);

}  // namespace trainer
