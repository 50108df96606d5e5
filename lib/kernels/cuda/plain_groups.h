#pragma once

#include "kernels/cuda/cursors.h"
#include "kernels/grouped_gemm.h"

/// A grouped GEMM without tensor cores, for any type, alignment and GPU. The host compiles it too, for the tests.
namespace trainer::cuda {

/// One thread's work is a pack of one row of the result.
TRAINER_HD int64_t packs_of(const GroupedGemm& grouped) {
  return grouped.all.out.rows * ceil_div(grouped.all.out.cols, lanes);
}

/// The last group that starts at or before `row`.
TRAINER_HD int64_t group_of_row(const GroupedGemm& grouped, int64_t row) {
  int64_t group = 0;
  for (int64_t end = grouped.groups(); end - group > 1;) {
    const int64_t middle = (group + end) / 2;
    (grouped.rows_of(middle).begin <= row ? group : end) = middle;
  }
  return group;
}

TRAINER_HD Value sum_pack(const Gemm& gemm, int64_t row, const Cursor& at) {
  const Tensor& left = gemm.left.matrix;
  const Tensor& right = gemm.right.matrix;
  if (gemm.right.transposed) {
    return by_lane([&](int i) {
      float sum = 0;
      for (int64_t pack = 0; i < at.count && pack * lanes < left.cols; ++pack) {
        const Cursor along = Cursor::of_pack(pack, left.cols);
        const Value terms = along.load(op::line(left, row)) * along.load(op::line(right, at.col + i));
        sum = along.fold(sum, terms, [](float a, float b) { return a + b; });
      }
      return sum;
    });
  }
  Value sum = 0.0F;
  for (int64_t term = 0; term < right.rows; ++term) {
    const op::Line factor = gemm.left.transposed ? op::line(left, term, row) : op::line(left, row, term);
    sum = sum + at.load(op::line(right, term)) * first_lane(Cursor{0, 1}.load(factor));
  }
  return sum;
}

TRAINER_HD void multiply_pack(const GroupedGemm& grouped, int64_t index) {
  const Tensor& out = grouped.all.out;
  const int64_t packs = ceil_div(out.cols, lanes);
  const int64_t row = index / packs;
  const int64_t each = out.rows / grouped.groups();
  const int64_t group = grouped.sums_rows() ? row / each : group_of_row(grouped, row);
  const Gemm gemm = grouped.of(group);
  const int64_t own_row = row - (grouped.sums_rows() ? group * each : grouped.rows_of(group).begin);
  if (own_row >= gemm.out.rows) return;
  const Cursor at = Cursor::of_pack(index - row * packs, out.cols);
  const Value sum = sum_pack(gemm, own_row, at) * gemm.scale;
  at.store(op::line(out, row), gemm.accumulate ? sum + at.load(op::line(out, row)) : sum);
}

}  // namespace trainer::cuda
