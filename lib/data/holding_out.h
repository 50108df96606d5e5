#pragma once

#include <optional>

#include "data/overlap.h"
#include "data/packing.h"
#include "data/subset.h"

namespace trainer {

struct Division {
  Subset train;
  Subset validation;
};

/// Holds data.validation's fraction out of a corpus, and warns of copies. Empty if the corpus is too small to divide.
std::optional<Division> hold_out(const std::shared_ptr<const Packed>& corpus, const DataConfig& config, uint64_t seed);

void warn_of_copies(const Overlap& overlap);

}  // namespace trainer
