#pragma once

#include <string>
#include <vector>

#include "comm/group.h"

namespace trainer {

struct CollectiveCheck {
  std::string name;
  int64_t wrong = 0;     ///< values on this rank, in fp32, bf16 and fp16
  double bandwidth = 0;  ///< the bytes that a rank has to send or receive, per second, in the best of three fp32 runs
};

/// Runs each operation of a group on small whole numbers, whose sums are exact, and times it on a tensor
/// of about `bytes`. Collective.
std::vector<CollectiveCheck> check_collectives(Group& group, Device& device, int64_t bytes);

}  // namespace trainer
