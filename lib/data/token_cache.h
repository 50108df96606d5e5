#pragma once

#include "data/encode.h"
#include "data/token_store.h"

namespace trainer {

/// The tokens of `files`, from the cache in `encoding.config.cache`; they are put there first if the files, the
/// settings or the tokenizer are new to it. Any number of processes may call this at once.
TokenStore cached_tokens(const std::vector<fs::path>& files, const Encoding& encoding);

}  // namespace trainer
