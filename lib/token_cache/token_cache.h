#pragma once

#include "token_cache/encode.h"
#include "token_cache/token_store.h"

namespace trainer {

/// The tokens of `files`, from the cache in `encoding.config.cache`; they are put there first if the files, the
/// settings or the tokenizer are new to it. Any number of processes may call this at once. The store keeps a copy of
/// `encoding`, to tokenize the files again if it turns out damaged.
///
/// If the encoding is private, an error names only the place of a bad row, and a file in the cache that has the rest.
TokenStore cached_tokens(const std::vector<fs::path>& files, const Encoding& encoding);

/// Where the fingerprint of a private run's records is kept, since it may not be in `output`. Only its owner can reach
/// the file, which need not exist yet.
fs::path fingerprint_file(const DataConfig& config, const fs::path& output);

}  // namespace trainer
