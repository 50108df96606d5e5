#pragma once

#include "comm/ranks.h"
#include "generate/decoding.h"

namespace trainer {

/// Makes prompts of what users write. Each leaves room for a new token, or is an InputError that says where it stands.
class Prompter {
 public:
  Prompter(Tokenizer tokenizer, int64_t context) : tokenizer_(std::move(tokenizer)), context_(context) {}

  /// The value of --prompt.
  Prompt of_flag(const std::string& text);
  /// A prompt for each row of a data file, or for each line of a text that is not blank.
  std::vector<Prompt> of_file(const fs::path& file);

 private:
  Prompt of_text(const std::string& text);
  Prompt checked(Prompt prompt) const;

  Tokenizer tokenizer_;
  int64_t context_;
};

/// What `make` returns on the leader, which alone may be able to read it. Collective.
std::vector<Prompt> from_leader(const Ranks& ranks, const std::function<std::vector<Prompt>()>& make);

}  // namespace trainer
