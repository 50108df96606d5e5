#include "data/pairs.h"

#include <algorithm>
#include <utility>

namespace trainer {

Sequence split_pairs(Sequence packed, bool labels_prompt) {
  const auto is_label = [](int32_t target) { return target >= 0; };
  // A private run's record may be blank.
  if (std::ranges::none_of(packed.targets, is_label)) return packed;
  const auto first = packed.targets.begin();
  for (const int32_t start : std::exchange(packed.starts, {})) {
    const auto chosen = std::find_if(first + start, packed.targets.end(), is_label);
    const auto rejected = std::find_if_not(chosen, packed.targets.end(), is_label) + 1;
    packed.prompts.push_back(static_cast<int32_t>(chosen - first) - start + 1);
    packed.starts.insert(packed.starts.end(), {start, static_cast<int32_t>(rejected - first)});
    if (labels_prompt) std::copy_n(packed.tokens.begin() + start + 1, packed.prompts.back() - 1, first + start);
  }
  return packed;
}

Sequence side_of(const Sequence& sequence, size_t pair, size_t side) {
  const size_t part = 2 * pair + side;
  const int64_t end = part + 1 < sequence.starts.size() ? sequence.starts[part + 1] : std::ssize(sequence.tokens);
  const auto prompt = sequence.tokens.begin() + sequence.starts[2 * pair];
  Sequence whole{.starts = {0}};
  if (side == 1) whole.tokens.assign(prompt, prompt + sequence.prompts[pair] - 1);
  whole.targets.assign(whole.tokens.size(), -1);
  for (int64_t i = sequence.starts[part]; i < end; ++i) {
    whole.tokens.push_back(sequence.tokens[i]);
    whole.targets.push_back(sequence.targets[i]);
  }
  return whole;
}

}  // namespace trainer
