#pragma once

#include <istream>

#include "generate/prompts.h"

namespace trainer {

/// A conversation with someone who types a message on each line.
class Dialogue {
 public:
  /// A prompt and its answer have `length` tokens at most, of which up to `answer` are kept free for the answer.
  Dialogue(Prompter& prompter, int64_t length, int64_t answer)
      : prompter_(prompter), length_(length), answer_(std::min(answer, length / 2)) {}

  /// Reads up to the next message that can be answered, and returns its prompt; nothing at the end of the input. The
  /// oldest exchanges are forgotten if there is no room for them. `ask` is called before each line.
  std::optional<Prompt> next(std::istream& input, const std::function<void()>& ask);
  void add_answer(const std::string& text) { conversation_.add("assistant", text); }

 private:
  Prompt prompt_after(const std::string& message);

  Prompter& prompter_;
  int64_t length_, answer_;
  Conversation conversation_;
};

}  // namespace trainer
