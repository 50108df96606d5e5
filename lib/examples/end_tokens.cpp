#include "examples/end_tokens.h"

#include "chat/chat_template.h"
#include "config/sources.h"
#include "examples/example.h"

namespace trainer {

std::vector<int32_t> taught_end_tokens(const DataConfig& config, const Tokenizer& tokenizer, bool has_conversations) {
  std::vector<int32_t> ends;
  const auto add = [&](std::optional<int32_t> token) {
    if (token && std::ranges::count(ends, *token) == 0) ends.push_back(*token);
  };
  if (has_conversations || is_chat(config)) {
    if (const auto chat = ChatTemplate::find(config, tokenizer)) std::ranges::for_each(chat->end_tokens(), add);
  }
  add(closing_token(example_reader(config).closing, tokenizer));
  for (const DataSource& source : config.train_sources) {
    add(closing_token(example_reader(source_config(config, source)).closing, tokenizer));
  }
  add(tokenizer.eos());
  return ends;
}

}  // namespace trainer
