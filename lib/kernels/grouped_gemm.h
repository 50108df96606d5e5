#pragma once

#include "kernels/ops.h"

namespace trainer {

/// One GEMM for each expert, over runs of sorted rows whose bounds only the device knows. Rows past the last run are
/// neither read nor written. One of the matrices is the experts' own, stacked: the right one, or, where the left one is
/// transposed, the result. That is a weights' gradient, which is fp32, and zero for an expert that has no rows.
struct GroupedGemm {
  static constexpr int64_t workspace_bytes_each = 64;

  Gemm all;
  Tensor starts;           ///< int32 [1, groups + 1]
  Tensor workspace;        ///< so many bytes for each group
  double usual_share = 1;  ///< of the rows that are used, for the forecast

  TRAINER_HD int64_t groups() const { return starts.cols - 1; }
  TRAINER_HD bool sums_rows() const { return all.left.transposed; }
  TRAINER_HD Range rows_of(int64_t group) const {
    return {starts.at<int32_t>(0, group), starts.at<int32_t>(0, group + 1)};
  }

  /// The GEMM of one group, if it has these rows.
  TRAINER_HD Gemm of(int64_t group, Range rows) const {
    const auto keep = [](Tensor& matrix, int64_t first, int64_t count) {
      matrix.data = matrix.address(first);
      matrix.rows = count;
    };
    Gemm own = all;
    Tensor& stacked = sums_rows() ? own.out : own.right.matrix;
    keep(stacked, group * (stacked.rows / groups()), stacked.rows / groups());
    keep(own.left.matrix, rows.begin, rows.end - rows.begin);
    keep(sums_rows() ? own.right.matrix : own.out, rows.begin, rows.end - rows.begin);
    return own;
  }
  TRAINER_HD Gemm of(int64_t group) const { return of(group, rows_of(group)); }
  /// One group's, if the router were even.
  Gemm usual() const {
    return of(0,
              {0, ceil_div(static_cast<int64_t>(usual_share * static_cast<double>(all.left.matrix.rows)), groups())});
  }
};

}  // namespace trainer
