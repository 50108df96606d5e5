#include "engine/reference.h"

#include <sodium.h>

#include <algorithm>

namespace trainer {

std::string to_bytes(std::span<const PairScores> scores) {
  return {reinterpret_cast<const char*>(scores.data()), scores.size_bytes()};
}

std::vector<PairScores> scores_in(std::string_view bytes) {
  std::vector<PairScores> scores(bytes.size() / sizeof(PairScores));
  std::copy_n(bytes.begin(), scores.size() * sizeof(PairScores), reinterpret_cast<char*>(scores.data()));
  return scores;
}

std::vector<PairScores::Key> pair_keys(std::span<const Sequence> sequences) {
  std::vector<PairScores::Key> keys;
  for (const Sequence& sequence : sequences) {
    for (size_t pair = 0; pair < sequence.prompts.size(); ++pair) {
      const int32_t* starts = &sequence.starts[2 * pair];
      const auto end =
          2 * pair + 2 < sequence.starts.size() ? sequence.tokens.begin() + starts[2] : sequence.tokens.end();
      std::vector<int32_t> words{sequence.prompts[pair], starts[1] - starts[0]};
      words.insert(words.end(), sequence.tokens.begin() + starts[0], end);
      PairScores::Key& key = keys.emplace_back();
      crypto_generichash(key.data(), key.size(), reinterpret_cast<const uint8_t*>(words.data()),
                         words.size() * sizeof(int32_t), nullptr, 0);
    }
  }
  return keys;
}

void ReferenceScores::add(std::vector<PairScores> scores) {
  std::ranges::stable_sort(scores, {}, &PairScores::key);
  const auto fresh = sorted_.insert(sorted_.end(), scores.begin(), scores.end());
  std::ranges::inplace_merge(sorted_, fresh, {}, &PairScores::key);
  sorted_.erase(std::ranges::unique(sorted_, {}, &PairScores::key).begin(), sorted_.end());
}

const PairScores* ReferenceScores::find(const PairScores::Key& key) const {
  const auto found = std::ranges::lower_bound(sorted_, key, {}, &PairScores::key);
  return found != sorted_.end() && found->key == key ? &*found : nullptr;
}

}  // namespace trainer
