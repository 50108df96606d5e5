#include "self_test/expert_cases.h"

#include "kernels/grouped_gemm.h"
#include "kernels/sorting.h"

namespace trainer::check {
namespace {

/// They are not compared: what is made from them is.
Tensor integers(Bench& b, int64_t rows, int64_t cols) {
  return b.upload(std::vector<int32_t>(rows * cols), DType::int32).reshaped(rows, cols);
}

void mixture(Bench& b) {
  constexpr int64_t experts = 45;
  constexpr int64_t active = 3;
  constexpr int64_t own_experts = 20;
  const int64_t tokens = std::min<int64_t>(b.rows, 19);
  const int64_t rows = tokens * active;
  const int64_t width = std::min<int64_t>(b.cols, 70);
  const auto matrix = [&](int64_t height) { return b.random(b.type, height, width); };
  const bool renormalises = b.rows % 2 == 0;

  const Tensor scores = b.floats(tokens, experts);
  const op::Sorting sorting{.choices = {integers(b, tokens, 2 * active)},
                            .first = 7,
                            .counts = b.floats(ceil_div(tokens, op::Sorting::run) + 1, own_experts),
                            .starts = integers(b, 1, own_experts + 1),
                            .places = integers(b, tokens, active),
                            .tokens = integers(b, 1, rows),
                            .weights = b.floats(rows, 1)};
  b.kernels.run(op::Route{{}, scores, sorting.choices, renormalises});
  b.kernels.run(op::RouteBackward{{},
                                  scores,
                                  sorting.choices,
                                  b.floats(tokens, active),
                                  b.random(b.type, tokens, experts),
                                  renormalises,
                                  b.floats(1, experts),
                                  0.5F,
                                  &b.floats(1, 1).at<float>(0, 0)});
  sort_choices(b.kernels, sorting);

  const op::UsedRows used{&sorting.starts.at<int32_t>(0, own_experts)};
  b.kernels.run(op::Dispatch{{}, matrix(rows), matrix(tokens), sorting.tokens, used});
  b.kernels.run(op::Collect{{}, matrix(tokens), matrix(rows), sorting.places});
  const op::WeightedActivation in{
      {op::Curve::silu, matrix(rows), {}, matrix(rows)}, sorting.weights, renormalises, used};
  b.kernels.run(op::ActivateExperts{{}, in, matrix(rows)});
  b.kernels.run(op::ActivateExpertsBackward{{}, in, matrix(rows), matrix(rows), matrix(rows), b.floats(rows, 1)});
}

/// Some experts have no rows, one has most of them, and the last row belongs to none.
void grouped_gemms(Bench& b) {
  constexpr int64_t groups = 5;
  constexpr int64_t width = 24;
  const auto rows = static_cast<int32_t>(b.rows);
  const Tensor starts = b.upload(std::vector<int32_t>{0, 0, 1, rows - 2, rows - 2, rows - 1}, DType::int32);
  const Tensor workspace = integers(b, groups, GroupedGemm::workspace_bytes_each / 4);
  const auto thin = [&] { return b.random(b.type, b.rows, width); };
  const Tensor weights = b.random(b.type, groups * width, b.cols);
  for (const bool adds : {false, true}) {
    for (const Gemm& all :
         {Gemm{thin(), {b.matrix()}, transposed(weights), adds, 0.5F}, Gemm{b.matrix(), {thin()}, {weights}, adds},
          Gemm{b.floats(groups * width, b.cols), transposed(thin()), {b.matrix()}, adds}}) {
      b.kernels.multiply_groups({all, starts, workspace});
    }
  }
}

}  // namespace

const Case experts_case{"routing to experts", mixture};
const Case grouped_gemm_case{"grouped GEMMs", grouped_gemms};

}  // namespace trainer::check
