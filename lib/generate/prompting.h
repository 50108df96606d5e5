#pragma once

#include "inputs/inputs.h"

/// From text to a model's input, and from its output to text.
namespace trainer {

/// The ids of `prompt` as a document's beginning. Empty if it has none, and the tokenizer has no token to begin with.
std::vector<int32_t> prompt_tokens(const Tokenizer& tokenizer, const std::string& prompt);

/// Takes the whole characters off the front of `bytes`, and leaves what may yet become one. Bytes that form none
/// become U+FFFD.
std::string take_characters(std::string& bytes);

}  // namespace trainer
