#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "token_cache/token_store.h"

/// Finds validation documents whose tokens are those of a training document. An answer is kept in the token cache.
namespace trainer {

struct Overlap {
  int64_t shared = 0;     ///< validation documents that have a copy
  int64_t documents = 0;  ///< all validation documents
  int64_t first = 0;      ///< of the shared ones, counted from 0 among all
};

Overlap overlap_of(const TokenStore& train, const TokenStore& validation);

/// The same for documents that are held out of `corpus`. `name` tells that choice from every other.
Overlap overlap_within(const TokenStore& corpus, const std::string& name,
                       const std::function<std::vector<int64_t>()>& held_out);

}  // namespace trainer
