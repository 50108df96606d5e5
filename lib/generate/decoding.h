#pragma once

#include <functional>
#include <set>
#include <string_view>

#include "generate/sampling.h"
#include "text/tokenizer.h"

namespace trainer {

class Continuation;

struct Prompt {
  std::vector<int32_t> tokens;
  Piece opening = Piece::continuation;  ///< what the first new token is to the text
};

/// `text` as a document's beginning. It has no tokens if the text has none, and the tokenizer has none to begin with.
Prompt plain_prompt(const Tokenizer& tokenizer, const std::string& text);

struct Generation {
  std::vector<int32_t> prompt;
  std::vector<int32_t> tokens;  ///< with the EOS, if there was one
  std::string text;             ///< without it
  bool ended = false;           ///< by an EOS rather than a limit
};

struct Decoding {
  const Tokenizer& tokenizer;
  const std::set<int64_t>& stops;
  int64_t max_tokens;  ///< that are added
  int64_t max_length;  ///< with the prompt
  /// Called on several threads at once.
  std::function<int32_t(std::span<float> logits, const Draw& draw)> choose;
  /// Gets each prompt's result, in the prompts' order.
  std::function<void(const Generation&)> finish;
  /// Gets the texts as they are made, in whole UTF-8 characters; bytes that form none become U+FFFD.
  std::function<void(std::string_view)> show = [](std::string_view) {};
};

/// The longest that a text can become.
int64_t longest_text(std::span<const Prompt> prompts, int64_t max_tokens, int64_t max_length);

/// Adds tokens to each prompt up to a stop or a limit. When a text ends, the next prompt takes its slot. Collective.
void decode(Continuation& continuation, std::span<const Prompt> prompts, const Decoding& decoding);

}  // namespace trainer
