#pragma once

#include "comm/group.h"

namespace trainer {

/// Collective over `ranks`, each of which has made its GPU current.
std::unique_ptr<Group> open_nccl_group(const Ranks& ranks);

}  // namespace trainer
