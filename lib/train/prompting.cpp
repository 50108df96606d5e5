#include "train/prompting.h"

#include "model/json_config.h"
#include "text/unicode.h"

namespace trainer {

std::vector<int32_t> prompt_tokens(const Tokenizer& tokenizer, const std::string& prompt) {
  std::vector<int32_t> ids = tokenizer.encode(prompt);
  // With neither text nor a BOS, the end of an earlier document is the only way to begin.
  const auto opening = ids.empty() && !tokenizer.bos() ? tokenizer.eos() : tokenizer.bos();
  if (opening && (ids.empty() || ids.front() != *opening)) ids.insert(ids.begin(), *opening);
  return ids;
}

std::set<int64_t> end_tokens(const ModelInputs& model) {
  std::set<int64_t> stops(model.description.eos_tokens.begin(), model.description.eos_tokens.end());
  if (const auto eos = model.tokenizer->eos()) stops.insert(*eos);
  if (!model.generation_config) return stops;
  const std::string text = read_config_text(*model.generation_config);
  try {
    const auto listed = JsonConfig(text, model.generation_config->string()).integers("eos_token_id");
    if (listed) stops.insert(listed->begin(), listed->end());
  } catch (const SettingError& error) {
    throw locate(error, *model.generation_config, text);
  }
  return stops;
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
