#include "token_cache/pair_tokens.h"

#include <algorithm>

namespace trainer {

void append_pair_tokens(WithSides<std::vector<int32_t>> ids, int64_t length, TokenRun& run) {
  auto& [alone, chosen, rejected] = ids;
  // As in TRL, a token that straddles the prompt and either answer belongs to the answers. Nothing predicts the first.
  const auto shared_with = [&](const auto& side) { return std::ranges::mismatch(ids[0], side).in1 - ids[0].begin(); };
  const int64_t prompt = std::max<int64_t>(1, std::min(shared_with(chosen), shared_with(rejected)));
  for (size_t side = 0; side < side_names.size(); ++side) {
    if (std::ssize(ids[1 + side]) > prompt) continue;
    throw RowError("has no token after the prompt in \"{}\"; a pair needs two answers", side_names[side]);
  }
  if (prompt >= length) {
    ++run.remarks[Remark::long_prompt];
    return;
  }
  if (std::max(std::ssize(chosen), std::ssize(rejected)) > length) ++run.remarks[Remark::truncated_pair];
  for (std::vector<int32_t>* side : {&chosen, &rejected}) side->resize(std::min(std::ssize(*side), length));
  if (chosen == rejected) ++run.remarks[Remark::equal_sides];

  const auto append = [&](std::span<const int32_t> tokens, int64_t unlabelled) {
    run.ignored.resize(run.tokens.size(), 0);
    run.ignored.resize(run.tokens.size() + unlabelled, 1);
    run.tokens.insert(run.tokens.end(), tokens.begin(), tokens.end());
  };
  append(chosen, prompt);
  append(std::span(rejected).subspan(prompt - 1), 1);
}

}  // namespace trainer
