#include "generate/dialogue.h"

#include "base/log.h"
#include "base/sizes.h"
#include "readers/characters.h"
#include "text/unicode.h"

namespace trainer {

Prompt Dialogue::prompt_after(const std::string& message) {
  if (text::find_invalid_utf8(message) != std::string::npos) throw RowError("is not valid UTF-8");
  Conversation kept = conversation_;
  kept.add("user", message);
  Prompt prompt = prompter_.of_conversation(kept);
  int64_t forgotten = 0;
  for (; std::ssize(prompt.tokens) + answer_ > length_ && kept.messages.size() > 1; forgotten += 2) {
    kept.messages.erase(kept.messages.begin(), kept.messages.begin() + 2);
    prompt = prompter_.of_conversation(kept);
  }
  if (std::ssize(prompt.tokens) >= length_) {
    throw RowError("has {} tokens, which leaves no room in a conversation of {}",
                   format_count(std::ssize(prompt.tokens)), format_count(length_));
  }
  if (forgotten > 0)
    log::info("The oldest {} messages are left out, to stay within {} tokens.", forgotten, format_count(length_));
  conversation_ = std::move(kept);
  return prompt;
}

std::optional<Prompt> Dialogue::next(std::istream& input, const std::function<void()>& ask) {
  for (std::string line; ask(), std::getline(input, line);) {
    if (line.starts_with(byte_order_mark)) line.erase(0, byte_order_mark.size());
    if (line.ends_with('\r')) line.pop_back();
    if (trimmed(line) == "/clear") {
      conversation_ = {};
    } else if (!is_blank(line)) {
      try {
        return prompt_after(line);
      } catch (const RowError& error) {
        log::warning("That message {}; it is left out.", error.what());
      }
    }
  }
  return {};
}

}  // namespace trainer
