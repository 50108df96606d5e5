#include "generate/prompt_sampler.h"

#include <bit>
#include <numeric>

#include "generate/generation.h"

namespace trainer {
namespace {

/// Finds each sequence's likeliest next token, whose logits may lie on several ranks. One row at a time comes to the
/// host.
class Ballot {
 public:
  Ballot(const Run& run, Engine& engine)
      : run_(run),
        engine_(engine),
        row_(engine.device().allocate(run.recipe.architecture.vocabulary * size_of(DType::fp32), Tier::pinned_host)),
        bias_(engine.device().allocate(run.recipe.architecture.vocabulary * size_of(DType::fp32), Tier::pinned_host)),
        serial_(engine.device().allocate(sizeof(int32_t), Tier::pinned_host)) {}

  /// Only the last token of each sequence has a target.
  std::vector<int32_t> next_tokens(std::span<const Sequence> sequences) {
    votes_.assign(sequences.size(), 0);
    const Decoding decoding{
        .watch = [this](const op::Logits& logits, const Tensor& serials) { fetch(logits, serials); }};
    engine_.evaluate(sequences, &decoding);
    engine_.finish();
    std::vector<int32_t> tokens;
    for (const int64_t vote : run_.ranks.largest(votes_)) tokens.push_back(static_cast<int32_t>(~vote & INT32_MAX));
    return tokens;
  }

 private:
  void fetch(const op::Logits& logits, const Tensor& serials) {
    Stream& stream = engine_.device().compute();
    if (logits.bias) stream.copy(bias_.get(), logits.bias.data, logits.bias.bytes());
    for (int64_t row = 0; row < logits.values.rows; ++row) {
      stream.copy(row_.get(), logits.values.address(row), logits.values.cols * size_of(DType::fp32));
      stream.copy(serial_.get(), serials.address(0, row), sizeof(int32_t));
      stream.call([this, logits] { vote(logits); });
    }
  }

  /// A larger logit makes a larger vote, and among equal ones so does a lower id.
  void vote(const op::Logits& logits) {
    std::vector<float> values(logits.values.cols);
    if (logits.bias) convert(bias_.get(), logits.bias.type, values.data(), DType::fp32, std::ssize(values));
    std::ranges::transform(values, std::span(reinterpret_cast<const float*>(row_.get()), values.size()), values.begin(),
                           std::plus{});
    const auto best = std::ranges::max_element(values);
    const auto bits = std::bit_cast<uint32_t>(*best);
    const int64_t rank = bits >> 31 != 0 ? ~bits : bits | 1U << 31;
    const int32_t serial = *reinterpret_cast<const int32_t*>(serial_.get());
    votes_[serial / run_.recipe.sequence_length] = rank << 31 | (INT32_MAX - logits.first - (best - values.begin()));
  }

  const Run& run_;
  Engine& engine_;
  Buffer row_, bias_, serial_;
  std::vector<int64_t> votes_;
};

}  // namespace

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

std::vector<PromptSampler::Tokens> PromptSampler::continuations(std::span<const Tokens> prompts) const {
  Ballot ballot(run_, engine_);
  std::vector<Tokens> added(prompts.size());
  std::vector<size_t> open(prompts.size());
  std::iota(open.begin(), open.end(), 0);
  for (int64_t count = 0; count < run_.config.report.sample_tokens && !open.empty(); ++count) {
    std::vector<Sequence> sequences;
    for (const size_t i : open) {
      Sequence& sequence = sequences.emplace_back(Sequence{.tokens = prompts[i], .starts = {0}});
      sequence.tokens.insert(sequence.tokens.end(), added[i].begin(), added[i].end());
      sequence.targets.assign(sequence.tokens.size(), -1);
      sequence.targets.back() = 0;
    }
    const Tokens next = ballot.next_tokens(sequences);
    std::vector<size_t> still_open;
    for (size_t k = 0; k < open.size(); ++k) {
      if (ends_.contains(next[k])) continue;
      added[open[k]].push_back(next[k]);
      if (std::ssize(sequences[k].tokens) + 1 < run_.recipe.sequence_length) still_open.push_back(open[k]);
    }
    open = still_open;
  }
  return added;
}

std::vector<Sample> PromptSampler::complete() const {
  std::vector<Sample> samples;
  while (samples.size() < prompts_.size()) {
    const size_t count = std::min<size_t>(run_.recipe.batch_size, prompts_.size() - samples.size());
    for (const Tokens& tokens : continuations(std::span(prompts_).subspan(samples.size(), count))) {
      const std::string& prompt = run_.config.report.prompts[samples.size()];
      std::string bytes = run_.model.tokenizer->decode(tokens, prompt.empty() ? Piece::first : Piece::continuation);
      const std::string text = take_characters(bytes);
      samples.push_back({std::ssize(samples) + 1, prompt, bytes.empty() ? text : text + "\uFFFD"});
    }
  }
  return samples;
}

}  // namespace trainer
