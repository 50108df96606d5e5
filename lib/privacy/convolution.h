#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace trainer {

/// The distribution of the sum of `count` independent draws from `masses`, modulo their number, a power of two.
std::vector<double> cyclic_power(std::span<const double> masses, int64_t count);

}  // namespace trainer
