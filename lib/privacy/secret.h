#pragma once

#include <functional>
#include <string>
#include <vector>

#include "comm/ranks.h"

namespace trainer {

/// As `Ranks::gather`.
using Gather = std::function<std::vector<std::string>(const std::string& mine)>;

/// 32 bytes from the first rank's operating system, the same on every rank. They travel sealed to a key pair that each
/// rank makes for the occasion, so whoever sees all that `gather` carries does not learn them. Collective.
std::string share_secret(int rank, const Gather& gather);
std::string share_secret(const Ranks& ranks);

}  // namespace trainer
