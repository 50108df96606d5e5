#include "self_test/kernel_checks.h"

#include <algorithm>

#include "base/error.h"
#include "device/replayer.h"
#include "self_test/expert_cases.h"
#include "self_test/reference.h"

namespace trainer {
namespace {

using namespace check;

double largest_error(const std::vector<std::vector<float>>& found, const std::vector<std::vector<float>>& expected) {
  double worst = 0;
  for (size_t tensor = 0; tensor < expected.size(); ++tensor) {
    const double scale = std::abs(std::ranges::max(expected[tensor], {}, [](float value) { return std::abs(value); }));
    for (size_t i = 0; i < expected[tensor].size(); ++i) {
      const double error = std::abs(found[tensor][i] - expected[tensor][i]) / std::max(scale, 1e-3);
      worst = std::isnan(error) ? INFINITY : std::max(worst, error);
    }
  }
  return worst;
}

constexpr std::array fp8_shapes{Shape{DType::bf16, 133, 144, 8}, Shape{DType::bf16, 3, 32, 0}};

/// The first fault of the cases, or nothing.
std::string fault_in(Device& device, const Backend& backend, std::span<const Case> cases,
                     std::span<const Shape> shapes) {
  return fault_of([&] {
    for (const Case& of : cases) {
      if (const KernelCheck check = check_case(device, backend, of, shapes); !check.passed())
        throw Error("the check of {} is off by {:.2g}", check.name, check.error);
    }
  });
}

}  // namespace

KernelCheck check_case(Device& device, const Backend& backend, const Case& of, std::span<const Shape> shapes) {
  const DType type = shapes.front().type;
  KernelCheck check{format_text("{} in {}", of.name, name_of(type)), 0,
                    type == DType::fp32   ? 2e-5
                    : type == DType::bf16 ? 2e-2
                                          : 3e-3};
  const auto host = open_cpu(1);
  for (const Shape shape : shapes) {
    Bench tried(device, backend, shape);
    Bench reference(*host, reference_backend(), shape);
    of.run(tried);
    of.run(reference);
    check.error = std::max(check.error, largest_error(tried.results(), reference.results()));
  }
  return check;
}

std::string fp8_fault(Device& device, Backend backend) {
  return fault_in(device, backend, std::array{fp8_cast_case, fp8_gemm_case}, fp8_shapes);
}

std::vector<OptionalPath> optional_paths(DType type, bool clips_records, bool uses_fp8, bool has_experts) {
  std::vector<OptionalPath> paths;
  if (type != DType::fp32) {
    paths.push_back({"Kernels compiled for one type",
                     [=](Device& device, const Backend& backend) {
                       const std::string fault =
                           uses_fp8 ? fault_in(device, backend, {&fp8_cast_case, 1}, fp8_shapes) : "";
                       return !fault.empty() ? fault
                                             : fault_in(device, backend, typed_cases,
                                                        std::array{Shape{type, 70, 64, 8}, Shape{type, 9, 1040, 8}});
                     },
                     [](Backend& backend) { backend.fused = backend.untyped_fused; }});
  }
  if (clips_records) {
    paths.push_back({"Batched GEMMs",
                     [type](Device& device, const Backend& backend) {
                       return fault_in(device, backend, {&batched_gemm_case, 1}, std::array{Shape{type, 300, 64, 8}});
                     },
                     [](Backend& backend) { backend.batched_gemm = nullptr; }});
  }
  if (uses_fp8) {
    paths.push_back({"fp8 GEMMs with fast accumulation",
                     [](Device& device, const Backend& backend) {
                       return fault_in(device, backend, {&fast_accumulation_case, 1}, fp8_shapes);
                     },
                     [](Backend& backend) { backend.fast_accumulation = false; }});
  }
  if (has_experts && type != DType::fp32) {
    paths.push_back({"CUTLASS's grouped GEMMs",
                     [type](Device& device, const Backend& backend) {
                       return fault_in(device, backend, {&grouped_gemm_case, 1}, std::array{Shape{type, 300, 136, 8}});
                     },
                     [](Backend& backend) { backend.grouped_gemm = backend.plain_grouped_gemm; }});
  }
  return paths;
}

std::vector<KernelCheck> check_kernels(Device& device, Backend backend, KernelSet set) {
  std::vector<Case> cases(typed_cases.begin(), typed_cases.end());
  cases.insert(cases.end(), untyped_cases.begin(), untyped_cases.end());
  cases.push_back(experts_case);
  std::vector fp8_cases{fp8_cast_case};
  if (set == KernelSet::all) {
    cases.insert(cases.end(), {gemm_case, batched_gemm_case, grouped_gemm_case, attention_case});
    fp8_cases.insert(fp8_cases.end(), {fp8_gemm_case, fast_accumulation_case});
  }

  std::vector<KernelCheck> checks;
  for (const Case& of : fp8_cases) {
    if (device.has_fp8()) checks.push_back(check_case(device, backend, of, fp8_shapes));
  }
  for (const Case& of : cases) {
    for (const DType type : {DType::fp32, DType::bf16, DType::fp16}) {
      if (type == DType::bf16 && !device.has_bf16()) continue;
      const std::array<Shape, 4> shapes{{{type, 70, 64, 8}, {type, 9, 45, 3}, {type, 5, 1040, 8}, {type, 4, 8200, 8}}};
      checks.push_back(check_case(device, backend, of, shapes));
    }
  }
  return checks;
}

}  // namespace trainer
