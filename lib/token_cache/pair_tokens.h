#pragma once

#include "examples/pairs.h"
#include "token_cache/token_store.h"

namespace trainer {

/// Appends a preference pair as one document: the prompt, the chosen answer, the prompt's last token again, and the
/// rejected answer. Only the answers are labels, which is how `split_pairs` finds the parts. Each side, with the
/// prompt, is cut to `length` tokens. A pair whose prompt leaves no room is only counted.
void append_pair_tokens(WithSides<std::vector<int32_t>> ids, int64_t length, TokenRun& run);

}  // namespace trainer
