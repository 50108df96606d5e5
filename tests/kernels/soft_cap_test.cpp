// Attention with a soft cap as a GPU runs it, here on the CPU's GEMMs and formulas.

#include <catch2/catch_test_macros.hpp>

#include "self_test/check_cases.h"
#include "self_test/kernel_checks.h"
#include "support/devices.h"

namespace trainer {
namespace {

Backend without_caps() {
  Backend backend = backend_of(DeviceKind::cpu);
  backend.caps_scores = false;
  return backend;
}

/// Several tiles of queries, with and without a window, after keys that have no query.
void long_sequence(check::Bench& b) {
  constexpr int32_t queries = 1100;
  constexpr int32_t keys = queries + 9;
  const auto heads = [&](int64_t rows, int64_t count) { return b.random(b.type, rows, 4 * count); };
  for (const int64_t window : {0, 70}) {
    AttentionBackward work{{.q = heads(queries, 2),
                            .k = heads(keys, 1),
                            .v = heads(keys, 1),
                            .out = heads(queries, 2),
                            .log_sums = b.random(DType::fp32, 2, queries, 0, true),
                            .queries = b.boundaries({0, 5, queries}, queries - 5),
                            .keys = b.boundaries({0, 5, keys}, keys - 5),
                            .head_size = 4,
                            .window = window,
                            .soft_cap = 2},
                           heads(queries, 2),
                           heads(queries, 2),
                           heads(keys, 1),
                           heads(keys, 1)};
    work.forward.workspace = b.upload(std::vector<uint8_t>(1 + b.kernels.workspace_bytes(work), 0xFF), DType::uint8);
    b.kernels.attend(work.forward);
    b.kernels.attend_backward(work);
  }
}

}  // namespace

TEST_CASE("a back end whose attention has no soft cap gets one from GEMMs", "[soft-cap]") {
  const auto host = open_cpu(1);
  for (const auto& [of, type] :
       {std::pair{check::attention_case, DType::bf16}, {{"tiles", long_sequence}, DType::fp32}}) {
    const KernelCheck check = check_case(*host, without_caps(), of, std::array{check::Shape{type, 70, 64, 8}});
    CAPTURE(check.name, check.error);
    CHECK(check.passed());
  }
}

}  // namespace trainer
