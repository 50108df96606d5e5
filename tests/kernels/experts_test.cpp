#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <numeric>

#include "kernels/cuda/plain_groups.h"
#include "kernels/sorting.h"
#include "self_test/expert_cases.h"
#include "self_test/kernel_checks.h"

namespace trainer {
namespace {

template <class T>
Tensor matrix_of(std::vector<T>& values, int64_t cols) {
  return Tensor::dense(values.data(), std::is_same_v<T, float> ? DType::fp32 : DType::int32, std::ssize(values) / cols,
                       cols);
}

}  // namespace

TEST_CASE("the GPU's plain grouped GEMM matches the reference") {
  Backend backend = backend_of(DeviceKind::cpu);
  backend.grouped_gemm = [](const GroupedGemm& grouped, void*) {
    for (int64_t index = 0; index < cuda::packs_of(grouped); ++index) cuda::multiply_pack(grouped, index);
  };
  for (const DType type : {DType::fp32, DType::bf16, DType::fp16}) {
    const std::array shapes{check::Shape{type, 12, 64, 8}, check::Shape{type, 9, 45, 3}};
    CHECK(check_case(*open_cpu(1), backend, check::grouped_gemm_case, shapes).passed());
  }
}

TEST_CASE(
    "the router picks the largest logits, and the sort is stable, with ties and with logits that are not finite") {
  const auto device = open_cpu(1);
  const Kernels kernels(*device);
  const Random random(7, Purpose::shuffle);
  uint64_t drawn = 0;
  const auto below = [&](int64_t bound) { return static_cast<int64_t>(random.bits(drawn++) % bound); };
  for (int round = 0; round < 100; ++round) {
    const int64_t experts = 1 + below(40);
    const int64_t active = 1 + below(std::min<int64_t>(experts, 8));
    const int64_t tokens = 1 + below(70);
    const int64_t first = below(experts);
    const int64_t own = 1 + below(experts - first);
    std::vector<float> logits(tokens * experts);
    for (float& logit : logits) logit = static_cast<float>(below(6));
    logits[below(experts)] = round % 3 == 0 ? NAN : round % 3 == 1 ? -INFINITY : 0;

    std::vector<std::pair<int32_t, int32_t>> expected;  // expert, token
    for (int32_t token = 0; token < tokens; ++token) {
      std::vector<int32_t> order(experts);
      std::iota(order.begin(), order.end(), 0);
      if (token > 0 || round % 3 == 2)
        std::ranges::stable_sort(order, std::greater{}, [&](int32_t e) { return logits[token * experts + e]; });
      for (const int32_t expert : std::span(order).first(active)) {
        if (expert >= first && expert < first + own) expected.emplace_back(expert - first, token);
      }
    }
    std::ranges::sort(expected);

    std::vector<float> counts((ceil_div(tokens, op::Sorting::run) + 1) * own), weights(tokens * active);
    std::vector<int32_t> choices(2 * tokens * active), starts(own + 1), places(tokens * active), rows(tokens * active);
    const op::Sorting sorting{{matrix_of(choices, 2 * active)},
                              first,
                              matrix_of(counts, own),
                              matrix_of(starts, own + 1),
                              matrix_of(places, active),
                              matrix_of(rows, tokens * active),
                              matrix_of(weights, 1)};
    kernels.run(op::Route{{}, matrix_of(logits, experts), sorting.choices});
    sort_choices(kernels, sorting);
    kernels.stream().synchronize();

    std::vector<std::pair<int32_t, int32_t>> found;
    for (int32_t expert = 0; expert < own; ++expert) {
      for (int32_t row = starts[expert]; row < starts[expert + 1]; ++row) found.emplace_back(expert, rows[row]);
    }
    CAPTURE(round);
    CHECK(found == expected);
    CHECK(std::isnan(sorting.choices.weight(0, 0)) == (round % 3 < 2));
  }
}

}  // namespace trainer
