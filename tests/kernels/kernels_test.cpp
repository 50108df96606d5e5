#include <catch2/catch_test_macros.hpp>

#include "base/error.h"
#include "kernels/cpu/backend.h"
#include "kernels/cuda/common_type.h"
#include "kernels/host_block.h"
#include "kernels/records.h"
#include "self_test/check_cases.h"
#include "self_test/kernel_checks.h"
#include "support/batched_gemm.h"
#include "support/devices.h"

namespace trainer {
namespace {

void require_passed(const std::vector<KernelCheck>& checks) {
  REQUIRE_FALSE(checks.empty());
  for (const KernelCheck& check : checks) {
    CAPTURE(check.name, check.error);
    CHECK(check.passed());
  }
}

Tensor row_of(auto& values, DType type) { return Tensor::dense(values.data(), type, 1, std::ssize(values)); }

}  // namespace

TEST_CASE("the device's kernels match the references") {
  const auto device = test::device(3);
  require_passed(check_kernels(*device, backend_of(device->kind())));
}

TEST_CASE("the second-best instruction set matches too") {
  if (cpu::supported_drivers().size() < 3) SKIP("this CPU has only the best and the reference");
  const Backend backend{[](const Op& op, void*) { cpu::supported_drivers()[1].run(op); }};
  require_passed(check_kernels(*open_cpu(1), backend, KernelSet::fused));
}

TEST_CASE("the GPU's drivers match on host threads", "[host-threads]") {
  require_passed(check_kernels(*open_cpu(1), {test::run_on_host_threads}, KernelSet::fused));
}

TEST_CASE("any one operand that is not aligned keeps a launch from the typed cursors", "[host-threads]") {
  const auto host = open_cpu(1);
  for (const check::Case& of : check::typed_cases) {
    check::Bench counted(*host, backend_of(DeviceKind::cpu), {DType::bf16, 4, 64, 8});
    of.run(counted);
    const auto operands = std::ssize(counted.results());
    for (int64_t odd = 0; odd < operands; ++odd) {
      CAPTURE(odd);
      // UBSan ends the test at a wide access that is not aligned.
      require_passed(
          {check_case(*host, {test::run_on_host_threads}, of, std::array{check::Shape{DType::bf16, 4, 64, 8, odd}})});
    }
  }
}

TEST_CASE("operands of one type and alignment get the typed cursors") {
  const Tensor x = Tensor::dense(dry_address(0), DType::bf16, 4, 64);
  Tensor wide = x;
  wide.type = DType::fp32;
  CHECK(cuda::common_type(op::Combine{.out = x, .x = x}) == DType::bf16);
  CHECK_FALSE(cuda::common_type(op::Combine{.out = x, .x = wide}));
  CHECK_FALSE(cuda::common_type(op::Combine{.out = x.col_range({0, 60})}));
}

TEST_CASE("each optional path passes its self-test, fails it when broken, and can be turned off") {
  Backend sound = backend_of(DeviceKind::cpu);
  sound.untyped_fused = sound.fused;
  sound.batched_gemm = test::multiply_batch;
  sound.plain_grouped_gemm = sound.grouped_gemm;
  Backend broken = sound;
  broken.grouped_gemm = [](const GroupedGemm&, void*) {};
  broken.fused = [](const Op& op, void*) {
    if (!std::holds_alternative<op::Activate>(op)) cpu::drivers().run(op);
  };
  broken.batched_gemm = [](const BatchedGemm&) { throw Error("not supported"); };
  broken.gemm = [](const Gemm& gemm) {
    if (!gemm.fast_accumulation) cpu::multiply(gemm);
  };
  const std::vector<OptionalPath> paths = optional_paths(DType::bf16, true, true, true);
  REQUIRE(paths.size() == 4);
  for (const OptionalPath& path : paths) {
    CAPTURE(path.name);
    CHECK(path.fault(*open_cpu(1), sound).empty());
    CHECK_FALSE(path.fault(*open_cpu(1), broken).empty());
    path.turn_off(broken);
    CHECK(path.fault(*open_cpu(1), broken).empty());
  }
}

TEST_CASE("tiles cover each pair of rows within a record once, and keep within their bound") {
  const Random random(3, Purpose::shuffle);
  uint64_t drawn = 0;
  for (int round = 0; round < 300; ++round) {
    const auto edge = static_cast<int32_t>(1 + random.bits(drawn++) % 9);
    const auto longest = static_cast<int32_t>(1 + random.bits(drawn++) % 30);
    std::vector<int32_t> starts{0};
    std::vector<size_t> record_of_row;
    for (uint64_t left = random.bits(drawn++) % 12; left > 0; --left) {
      starts.push_back(starts.back() + static_cast<int32_t>(random.bits(drawn++) % (longest + 1)));
      record_of_row.resize(starts.back(), starts.size());
    }
    const auto tiles = pair_tiles({row_of(starts, DType::int32), starts.data()}, edge);
    CHECK(std::ssize(tiles) <= most_pair_tiles(starts.back(), longest, edge));
    int wrong = 0;
    for (int32_t row = 0; row < starts.back(); ++row) {
      for (int32_t key = row; key >= 0 && record_of_row[key] == record_of_row[row]; --key) {
        wrong += 1 != std::ranges::count_if(tiles, [&](const op::PairTile& t) {
                   return row >= t.first_row && row < t.end_row && key >= t.first_key && key < t.end_key;
                 });
      }
    }
    CHECK(wrong == 0);
  }
}

TEST_CASE("a weight that is not finite is not hidden by NF4") {
  constexpr int64_t edge = 2 * op::nf4_block;
  for (const int64_t scale_rows : {edge, int64_t{2}}) {
    std::vector<float> values(edge * edge, 1);
    std::vector<float> scales(2 * edge);
    std::vector<uint8_t> codes(edge * edge / 2);
    values[5] = NAN;
    const op::Nf4Matrix matrix{Tensor::dense(codes.data(), DType::uint8, edge, edge / 2),
                               Tensor::dense(scales.data(), DType::fp32, scale_rows, 2 * edge / scale_rows),
                               Tensor::dense(values.data(), DType::fp32, edge, edge)};
    for (const Op& op :
         {Op(op::FindNf4Scales{{}, matrix}), Op(op::QuantiseNf4{{}, matrix}), Op(op::WidenNf4{{}, matrix})})
      cpu::drivers().run(op);
    CHECK(std::isnan(values[5]));
    CHECK(std::ranges::count(values, 1.0F) == edge * edge - op::nf4_block);
  }
}

TEST_CASE("the check notices a kernel that does nothing") {
  for (const KernelCheck& check : check_kernels(*open_cpu(1), {[](const Op&, void*) {}}, KernelSet::fused)) {
    CHECK_FALSE(check.passed());
  }
}

TEST_CASE("a bf16 weight and its remainder hold any master exactly") {
  std::vector<float> masters{0.0F, -0.0F, 1.00390625F, -1.00390625F, 1.9999999F};
  for (int i = 0; i < 1000; ++i) masters.push_back(Random(1, Purpose::initialization).normal(i));
  std::vector<uint16_t> weights(masters.size());
  std::vector<uint16_t> rests(masters.size());
  std::vector<float> found(masters.size());
  const op::Master master{row_of(weights, DType::bf16), row_of(rests, DType::int16)};
  cpu::drivers().run(op::CopyMaster{{}, master, row_of(masters, DType::fp32), op::CopyMaster::Direction::write});
  cpu::drivers().run(op::CopyMaster{{}, master, row_of(found, DType::fp32), op::CopyMaster::Direction::read});
  CHECK(found == masters);
  convert(weights.data(), DType::bf16, found.data(), DType::fp32, std::ssize(found));
  for (size_t i = 0; i < found.size(); ++i) REQUIRE(std::abs(found[i] - masters[i]) <= std::abs(masters[i]) / 256);
}

TEST_CASE("one NaN among the logits reaches the loss") {
  std::vector<float> logits(100, 1);
  logits[37] = NAN;
  std::vector<int32_t> target{2};
  std::vector<float> summary(2);
  const op::SummarizeLogits kernel{
      {}, {row_of(logits, DType::fp32), {}, row_of(target, DType::int32)}, row_of(summary, DType::fp32)};
  for (const cpu::Drivers& drivers : cpu::supported_drivers()) {
    drivers.run(kernel);
    CHECK(std::isnan(std::exchange(summary[0], 0)));
  }
  test::run_on_host_threads(kernel, nullptr);
  CHECK(std::isnan(summary[0]));
}

TEST_CASE("dropout keeps the mean, and its rows and columns are independent") {
  constexpr int64_t edge = 512;
  std::vector<float> values(edge * edge, 1);
  std::vector<int32_t> tokens(edge);
  for (int i = 0; i < edge; ++i) tokens[i] = i;
  const Tensor x = Tensor::dense(values.data(), DType::fp32, edge, edge);
  cpu::drivers().run(
      op::Combine{.out = x, .x = x, .dropout = {0.25F, {7, Purpose::dropout}, row_of(tokens, DType::int32)}});
  const auto mean_product = [&](size_t distance) {
    double sum = 0;
    for (size_t i = 0; i < values.size(); ++i) sum += values[i] * values[(i + distance) % values.size()];
    return sum / static_cast<double>(values.size());
  };
  CHECK(std::abs(mean_product(0) - 4.0 / 3) < 0.01);
  CHECK(std::abs(mean_product(1) - 1) < 0.01);
  CHECK(std::abs(mean_product(edge) - 1) < 0.01);
}

}  // namespace trainer
