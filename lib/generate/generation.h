#pragma once

#include <functional>
#include <set>
#include <string_view>

#include "config/run_config.h"
#include "generate/sampling.h"
#include "text/tokenizer.h"

namespace trainer {

class Continuation;

/// The ids of `prompt` as a document's beginning. Empty if it has none, and the tokenizer has no token to begin with.
std::vector<int32_t> prompt_tokens(const Tokenizer& tokenizer, const std::string& prompt);

/// Takes the whole characters off the front of `bytes`, and leaves what may yet become one. Bytes that form none
/// become U+FFFD.
std::string take_characters(std::string& bytes);

struct GenerationRequest {
  std::string model;  ///< as for `select_subject`
  std::string prompt;
  std::optional<std::string> tokenizer;
  std::optional<DeviceKind> device;
  std::optional<Precision> precision;
  std::optional<BaseStorage> lora_base;  ///< by default as in training
  int64_t max_tokens = 128;
  std::vector<std::string> stop_tokens;  ///< beside the model's EOS tokens, as the tokenizer spells them
  Sampling sampling;
};

struct Generation {
  std::vector<int32_t> prompt;
  std::vector<int32_t> tokens;  ///< with the EOS, if there was one
  std::string text;             ///< without it
  bool ended = false;           ///< by an EOS rather than a limit
};

struct Decoding {
  const Tokenizer& tokenizer;
  const std::set<int64_t>& stops;
  Piece opening;  ///< what the first new token is to the text
  std::function<int32_t(std::span<const float> logits, int64_t position)> choose;
  std::function<void(std::string_view)> show = [](std::string_view) {};
};

/// Adds tokens to `prompt` up to a stop, or until the text is as long as `continuation` has room for. Collective.
Generation decode(Continuation& continuation, const std::vector<int32_t>& prompt, const Decoding& decoding);

/// Continues the prompt on one device. `show` gets the prompt and then the text as it is made, always in whole UTF-8
/// characters; bytes that form none become U+FFFD.
Generation generate(const GenerationRequest& request, const std::function<void(std::string_view)>& show);

}  // namespace trainer
