#include <omp.h>

#include <algorithm>

#include "kernels/cpu/backend.h"

namespace trainer::cpu {
namespace {

void multiply_group(const Gemm& gemm) {
  if (gemm.left.cols() > 0) {
    multiply(gemm);
  } else {
    drivers().run(op::Combine{.out = gemm.out});
  }
}

}  // namespace

void multiply_groups(const GroupedGemm& grouped, void* /*stream*/) {
  // oneDNN generates code for each new shape in 16 bits, which a group this short would not repay.
  constexpr int64_t few_rows = 512;
  const int64_t all_rows = grouped.rows_of(grouped.groups() - 1).end;
  std::vector<int64_t> small;
  for (int64_t group = 0; group < grouped.groups(); ++group) {
    const int64_t rows = grouped.rows_of(group).size();
    if (rows == 0 && (!grouped.sums_rows() || grouped.all.accumulate)) continue;
    // A thread that has an expert to itself packs its weights once. The threads share one that would keep them waiting.
    if (rows * omp_get_max_threads() > all_rows) {
      multiply_group(grouped.of(group));
    } else {
      small.push_back(group);
    }
  }
  std::ranges::stable_sort(small, std::greater{}, [&](int64_t group) { return grouped.rows_of(group).size(); });
#pragma omp parallel for schedule(dynamic) if (small.size() > 1)
  for (const int64_t group : small) {
    const int64_t rows = grouped.rows_of(group).size();
    if (rows > 0 && rows < few_rows && grouped.all.left.matrix.type != DType::fp32) {
      multiply_alone(drivers(), grouped.of(group));
    } else {
      multiply_group(grouped.of(group));
    }
  }
}

}  // namespace trainer::cpu
