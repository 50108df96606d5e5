#include "generate/prompt_sampler.h"

#include "generate/continuation.h"
#include "generate/generation.h"

namespace trainer {

PromptSampler::PromptSampler(const Run& run, Engine& engine) : run_(run), engine_(engine) {
  const RunConfig& config = run.config;
  if (config.report.prompts.empty()) return;
  const std::optional<Tokenizer>& tokenizer = run.model.tokenizer;
  if (!tokenizer) throw SettingError("report.prompts", "is set, but the model has no tokenizer; set model.tokenizer");
  for (const std::string& prompt : config.report.prompts) {
    const int64_t length = std::ssize(prompts_.emplace_back(prompt_tokens(*tokenizer, prompt)));
    if (length > 0 && length < run.recipe.sequence_length) continue;
    throw SettingError("report.prompts",
                       "has {} tokens in prompt {}, but a prompt needs from 1 to {}, one fewer than "
                       "data.sequence_length; change the one or the other",
                       format_count(length), prompts_.size(), format_count(run.recipe.sequence_length - 1));
  }
  ends_ = end_tokens(run.model);
  if (!config.data.chat) return;
  if (const auto id = tokenizer->find(config.data.chat == ChatPreset::chatml ? "<|im_end|>" : "<|eot_id|>"))
    ends_.insert(*id);
}

std::vector<Sample> PromptSampler::complete() const {
  // Unlike `choose_token` it takes logits that are not finite, since a sample must not end a run.
  const auto likeliest = [](std::span<const float> logits, int64_t /*position*/) {
    return static_cast<int32_t>(std::ranges::max_element(logits) - logits.begin());
  };
  const auto& report = run_.config.report;
  std::vector<Sample> samples;
  for (const std::vector<int32_t>& tokens : prompts_) {
    const std::string& prompt = report.prompts[samples.size()];
    const int64_t number = std::ssize(samples) + 1;
    Continuation continuation(engine_, run_.ranks,
                              std::min(std::ssize(tokens) + report.sample_tokens, run_.recipe.sequence_length));
    const Piece opening = prompt.empty() ? Piece::first : Piece::continuation;
    samples.push_back(
        {number, prompt, decode(continuation, tokens, {*run_.model.tokenizer, ends_, opening, likeliest}).text});
  }
  return samples;
}

}  // namespace trainer
