#include "generate/sampling.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "base/random.h"
#include "families/json_config.h"

namespace trainer {
namespace {

constexpr double largest_factor = 1e6;

void warn_of_unused(const JsonConfig& file, bool samples) {
  std::vector<std::string> unused;
  for (const char* key : {"no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens",
                          "sequence_bias", "min_length", "min_new_tokens", "forced_eos_token_id", "stop_strings",
                          "exponential_decay_length_penalty", "penalty_alpha", "watermarking_config"}) {
    if (file.is_on(key)) unused.emplace_back(key);
  }
  for (const char* key : {"epsilon_cutoff", "eta_cutoff", "top_h"}) {
    if (samples && file.is_on(key)) unused.emplace_back(key);
  }
  for (const std::string key : {"num_beams", "guidance_scale", "encoder_repetition_penalty", "typical_p"}) {
    if ((samples || key != "typical_p") && file.number(key, 0, largest_factor).value_or(1) != 1) unused.push_back(key);
  }
  if (unused.empty()) return;
  log::warning("Not applied from generation_config.json, so the text may differ from Transformers': {}.",
               list_of(unused, "and"));
}

Sampling sampling_from(const SamplingFlags& flags, const JsonConfig& file) {
  std::vector<std::string> taken;
  const auto settle = [&]<class T>(const std::optional<T>& flag, const char* key, double least, double most, T usual) {
    if (flag) return *flag;
    const T value = static_cast<T>(file.number(key, least, most).value_or(usual));
    if (value != usual) taken.push_back(format_text("{} {}", key, value));
    return value;
  };
  const bool file_samples = file.flag("do_sample").value_or(false);
  const bool samples =
      flags.temperature ? *flags.temperature > 0 : file_samples || flags.top_k || flags.top_p || flags.min_p;
  Sampling sampling{.seed = flags.seed};
  sampling.repetition_penalty = settle(flags.repetition_penalty, "repetition_penalty", 1e-6, largest_factor, 1.0);
  if (samples) {
    constexpr int64_t top_k_of_transformers = 50;
    if (file_samples && !flags.temperature) taken.emplace_back("do_sample");
    sampling.temperature = settle(flags.temperature, "temperature", 0, largest_factor, 1.0);
    sampling.top_k = settle(flags.top_k, "top_k", 0, INT32_MAX, file_samples ? top_k_of_transformers : 0);
    sampling.top_p = settle(flags.top_p, "top_p", 0, 1, 1.0);
    sampling.min_p = settle(flags.min_p, "min_p", 0, 1, 0.0);
  }
  if (!taken.empty()) log::info("From generation_config.json: {}.", list_of(taken, "and"));
  warn_of_unused(file, samples);
  return sampling;
}

bool are_finite(std::span<const float> logits) {
  const float* values = logits.data();
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (size_t i = 0; i < logits.size(); ++i) sum += 0 * values[i];
  return sum == 0;
}

void penalise(std::span<float> logits, std::span<const int32_t> text, float penalty) {
  for (const int32_t token : std::set(text.begin(), text.end())) {
    float& logit = logits[token];
    logit = logit < 0 ? logit * penalty : logit / penalty;
  }
}

/// The k-th largest.
float least_of_top(std::span<const float> logits, int64_t k) {
  if (k == 0 || k >= std::ssize(logits)) return -INFINITY;
  std::vector<float> top(k);
  std::ranges::partial_sort_copy(logits, top, std::greater{});
  return top.back();
}

struct Candidate {
  double weight;  ///< 1 for the likeliest
  int32_t token;
};

double total_of(const std::vector<Candidate>& candidates) {
  double total = 0;
  for (const Candidate& candidate : candidates) total += candidate.weight;
  return total;
}

void keep_nucleus(std::vector<Candidate>& candidates, double top_p) {
  const double total = total_of(candidates);
  // The lighter ones together hold less than what is left out, so they need not be sorted.
  const double least = (1 - top_p) * total / static_cast<double>(2 * candidates.size());
  std::erase_if(candidates, [&](const Candidate& candidate) { return candidate.weight < least; });
  std::ranges::stable_sort(candidates, std::greater{}, &Candidate::weight);
  size_t kept = 1;
  for (double sum = candidates.front().weight; kept < candidates.size() && sum < top_p * total; ++kept)
    sum += candidates[kept].weight;
  candidates.resize(kept);
}

}  // namespace

void check_flags(const SamplingFlags& flags) {
  const auto require = [](const char* flag, const auto& value, auto holds, const char* rule) {
    if (value && !(std::isfinite(*value) && holds(*value)))
      throw InputError("{} is {}, but must be {}", flag, *value, rule);
  };
  const auto is_not_negative = [](auto value) { return value >= 0; };
  require("--temperature", flags.temperature, is_not_negative, "0 or more");
  require("--top-k", flags.top_k, is_not_negative, "0 or more");
  require("--top-p", flags.top_p, [](double p) { return p > 0 && p <= 1; }, "above 0 and at most 1");
  require("--min-p", flags.min_p, [](double p) { return p >= 0 && p <= 1; }, "from 0 to 1");
  require(
      "--repetition-penalty", flags.repetition_penalty,
      [](double factor) { return factor >= 1 / largest_factor && factor <= largest_factor; },
      "from a millionth to a million");
}

Sampling settle_sampling(const SamplingFlags& flags, const std::string& generation_config) try {
  return sampling_from(flags, JsonConfig(generation_config));
} catch (const SettingError& error) {
  throw locate(error, "generation_config.json", generation_config);
}

int32_t likeliest_token(std::span<const float> logits) {
  const float* values = logits.data();
  float largest = -INFINITY;
#pragma omp simd reduction(max : largest)
  for (size_t i = 0; i < logits.size(); ++i) largest = values[i] > largest ? values[i] : largest;
  const auto found = std::ranges::find(logits, largest);
  return found == logits.end() ? 0 : static_cast<int32_t>(found - logits.begin());
}

int32_t choose_token(std::span<float> logits, const Sampling& sampling, const Draw& draw) {
  if (!are_finite(logits))
    throw Error("the model's logits are not finite; if it runs in fp16, use --precision bf16 or fp32");
  if (sampling.repetition_penalty != 1) penalise(logits, draw.text, static_cast<float>(sampling.repetition_penalty));
  const int32_t best = likeliest_token(logits);
  if (sampling.temperature == 0) return best;

  const float least = least_of_top(logits, sampling.top_k);
  std::vector<Candidate> candidates;
  for (int32_t token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] >= least)
      candidates.push_back({std::exp((double{logits[token]} - logits[best]) / sampling.temperature), token});
  }
  if (sampling.top_p < 1) keep_nucleus(candidates, sampling.top_p);
  std::erase_if(candidates, [&](const Candidate& candidate) { return candidate.weight < sampling.min_p; });

  const Random random(sampling.seed, Purpose::sampling);
  double left = total_of(candidates) * (draw.prompt == 0 ? random : random.fork(draw.prompt)).uniform(draw.position);
  for (const auto& [weight, token] : candidates) {
    left -= weight;
    if (left < 0) return token;
  }
  return best;
}

}  // namespace trainer
