#include "generate/sampling.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "base/error.h"
#include "base/random.h"

namespace trainer {

int32_t choose_token(std::span<const float> logits, const Sampling& sampling, int64_t position) {
  if (!std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); })) {
    throw Error("the model's logits are not finite; if it runs in fp16, use --precision bf16 or fp32");
  }
  const auto best = static_cast<int32_t>(std::ranges::max_element(logits) - logits.begin());
  if (sampling.temperature == 0) return best;

  struct Candidate {
    double weight;
    int32_t token;
  };
  std::vector<Candidate> candidates;
  candidates.reserve(logits.size());
  double total = 0;
  for (int32_t token = 0; token < std::ssize(logits); ++token) {
    candidates.push_back({std::exp((double{logits[token]} - logits[best]) / sampling.temperature), token});
    total += candidates.back().weight;
  }
  if (sampling.top_p < 1) {
    std::ranges::stable_sort(candidates, std::greater{}, &Candidate::weight);
    const double enough = sampling.top_p * total;
    total = candidates.front().weight;
    for (size_t i = 1; i < candidates.size() && total < enough; ++i) total += candidates[i].weight;
  }
  double left = total * Random(sampling.seed, Purpose::sampling).uniform(position);
  for (const auto& [weight, token] : candidates) {
    left -= weight;
    if (left < 0) return token;
  }
  return best;
}

}  // namespace trainer
