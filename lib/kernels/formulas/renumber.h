#pragma once

#include "kernels/formulas/elementwise.h"

namespace trainer::op {

/// Numbers the ids from `begin` up to `end` anew, from `first`. The others become -1, or with `keeps` stay as `out` has
/// them.
struct Renumber : Map {
  Tensor out, ids;  ///< int32 [1, n]
  int32_t begin = 0, end = 0, first = 0;
  bool keeps = false;

  Extent extent() const { return {ids.cols, 1}; }
  template <class Cursor>
  TRAINER_HD void apply(int64_t i, const Cursor& /*at*/) const {
    const int32_t id = ids.at<int32_t>(0, i);
    if (id >= begin && id < end) {
      out.at<int32_t>(0, i) = id - begin + first;
    } else if (!keeps) {
      out.at<int32_t>(0, i) = -1;
    }
  }
};

}  // namespace trainer::op
