#pragma once

#include "data/dataset.h"

namespace trainer {

/// From a sequence whose parts are documents of `append_pair_tokens` to one of pairs; see `Sequence::prompts`.
Sequence split_pairs(Sequence packed, bool labels_prompt);

/// One side of a pair of a sequence, with its prompt. `side` is 0 for the chosen one, and 1 for the rejected.
Sequence side_of(const Sequence& sequence, size_t pair, size_t side);

}  // namespace trainer
