#pragma once

#include <vector>

namespace trainer {

/// How one kind of block rotates Q and K.
struct Rotary {
  std::vector<float> frequencies;  ///< radians a position, scaling applied; one per rotated pair of a head
};

}  // namespace trainer
