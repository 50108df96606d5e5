#pragma once

#include "kernels/kernels.h"

namespace trainer {

/// Fills in the tensors of `sorting` from its choices: a counting sort, with one order on any device.
inline void sort_choices(const Kernels& kernels, const op::Sorting& sorting) {
  const Tensor of_runs = sorting.counts.row_range({0, sorting.counts.rows - 1});
  kernels.run(op::CountChoices{{}, sorting.choices, sorting.first, op::Sorting::run, of_runs});
  kernels.run(op::SumEarlierRows{{}, sorting.counts});
  kernels.run(op::StartExperts{{}, sorting});
  kernels.run(op::PlaceChoices{{}, sorting});
}

}  // namespace trainer
