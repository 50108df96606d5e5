#include <catch2/catch_test_macros.hpp>

#include "kernels/cpu/backend.h"
#include "kernels/host_block.h"
#include "kernels/self_check.h"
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
  for (const cpu::Drivers& drivers : cpu::supported_drivers()) {
    std::vector<float> summary(2);
    drivers.run(op::SummarizeLogits{
        {}, {row_of(logits, DType::fp32), {}, row_of(target, DType::int32)}, row_of(summary, DType::fp32)});
    CHECK(std::isnan(summary[0]));
  }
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
