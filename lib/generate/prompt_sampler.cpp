#include "generate/prompt_sampler.h"

#include "base/log.h"
#include "generate/continuation.h"

namespace trainer {

PromptSampler::PromptSampler(const Run& run, Engine& engine) : run_(run), engine_(engine) {
  const RunConfig& config = run.config;
  if (config.report.prompts.empty()) return;
  const std::optional<Tokenizer>& tokenizer = run.model.tokenizer;
  if (!tokenizer) throw SettingError("report.prompts", "is set, but the model has no tokenizer; set model.tokenizer");
  for (const std::string& prompt : config.report.prompts) {
    const int64_t length = std::ssize(prompts_.emplace_back(plain_prompt(*tokenizer, prompt)).tokens);
    if (length > 0 && length < run.recipe.sequence_length) continue;
    throw SettingError("report.prompts",
                       "has {} tokens in prompt {}, but a prompt needs from 1 to {}, one fewer than "
                       "data.sequence_length; change the one or the other",
                       format_count(length), prompts_.size(), format_count(run.recipe.sequence_length - 1));
  }
  ends_ = end_tokens(run.model);
}

std::vector<Sample> PromptSampler::complete() const {
  if (prompts_.empty()) return {};
  // Unlike `choose_token` it takes logits that are not finite, since a sample must not end a run.
  const auto choose = [](std::span<const float> logits, const Draw& /*draw*/) { return likeliest_token(logits); };
  const auto& report = run_.config.report;
  std::vector<Sample> samples;
  const auto finish = [&](const Generation& made) {
    samples.push_back({std::ssize(samples) + 1, report.prompts[samples.size()], made.text});
  };
  constexpr int64_t most_at_once = 64;
  const int64_t length = longest_text(prompts_, report.sample_tokens, run_.recipe.sequence_length);
  Continuation continuation(engine_, run_.ranks, {std::min(std::ssize(prompts_), most_at_once), length});
  if (!continuation.is_cached() && length > engine_.rank_plan().micro_batch_tokens) {
    log::warning(
        "No samples are made: memory has no room for their KV cache, nor one context rank for {} tokens. "
        "Shorten report.prompts or report.sample_tokens.",
        format_count(length));
    return {};
  }
  decode(continuation, prompts_, {*run_.model.tokenizer, ends_, report.sample_tokens, length, choose, finish});
  return samples;
}

}  // namespace trainer
