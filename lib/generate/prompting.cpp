#include "generate/prompting.h"

#include "text/unicode.h"

namespace trainer {

std::vector<int32_t> prompt_tokens(const Tokenizer& tokenizer, const std::string& prompt) {
  std::vector<int32_t> ids = tokenizer.encode_prompt(prompt);
  // With neither text nor a BOS, the end of an earlier document is the only way to begin.
  if (ids.empty() && tokenizer.eos()) ids.push_back(*tokenizer.eos());
  return ids;
}

std::string take_characters(std::string& bytes) {
  std::string whole;
  for (;;) {
    const size_t valid = std::min(text::find_invalid_utf8(bytes), bytes.size());
    whole += bytes.substr(0, valid);
    bytes.erase(0, valid);
    if (bytes.empty()) return whole;
    size_t begun = 1;
    while (begun < bytes.size() && text::is_inner_byte(bytes[begun])) ++begun;
    const bool unfinished = begun < text::char_size(bytes.front());
    if (unfinished && begun == bytes.size()) return whole;
    whole += "\uFFFD";
    bytes.erase(0, unfinished ? begun : 1);
  }
}

}  // namespace trainer
