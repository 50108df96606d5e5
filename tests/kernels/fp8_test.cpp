#include <c10/util/Float8_e4m3fn.h>

#include <catch2/catch_test_macros.hpp>

#include "base/error.h"
#include "kernels/cpu/backend.h"
#include "kernels/host_block.h"
#include "self_test/kernel_checks.h"
#include "support/devices.h"

namespace trainer {
namespace {

constexpr int64_t edge = 256;
constexpr int64_t count = edge * edge;

float from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

struct Square {
  std::array<uint16_t, count> values;
  std::array<uint8_t, count> straight, transposed;
  op::Fp8Scale scale;
};

/// Measures and casts `square.values` on the device.
void cast(Device& device, Backend backend, Square& square) {
  const Kernels kernels(device.compute(), backend);
  const Buffer memory = device.allocate(sizeof square, Tier::device);
  auto* there = reinterpret_cast<Square*>(memory.get());
  const auto matrix = [](void* data, DType type) { return Tensor::dense(data, type, edge, edge); };
  square.scale = {};
  kernels.stream().copy(there, &square, sizeof square);
  kernels.run(op::Amax{{}, matrix(&there->values, DType::bf16), &there->scale.largest});
  kernels.run(op::CastFp8{matrix(&there->values, DType::bf16), &there->scale, matrix(&there->straight, DType::e4m3),
                          matrix(&there->transposed, DType::e4m3)});
  kernels.stream().copy(&square, there, sizeof square);
  kernels.stream().synchronize();
}

/// `check` sees what each back end makes of `square.values`.
void on_every_backend(Square& square, const std::function<void()>& check) {
  const auto host = open_cpu(2);
  const Backend baseline{[](const Op& op, void*) { cpu::supported_drivers().back().run(op); }};
  for (const Backend& backend : {baseline, Backend{test::run_on_host_threads}}) {
    cast(*host, backend, square);
    check();
  }
  const auto device = test::device(2);
  cast(*device, backend_of(device->kind()), square);
  check();
}

}  // namespace

TEST_CASE("every bf16 value is cast to the code that PyTorch gives it", "[fp8]") {
  for (const float unit : {1.0F, 0x1p-30F}) {
    const auto square = std::make_unique<Square>();
    for (int i = 0; i < count; ++i) square->values[i] = std::abs(from_bf16(i)) <= 448 * unit ? i : 0;
    on_every_backend(*square, [&] {
      CHECK(square->scale.unit == unit);
      int wrong = 0;
      for (int i = 0; i < count; ++i) {
        const uint8_t expected = c10::Float8_e4m3fn(from_bf16(square->values[i]) / unit).x;
        wrong += square->straight[i] != expected || square->transposed[i % edge * edge + i / edge] != expected;
      }
      CHECK(wrong == 0);
    });
  }
}

TEST_CASE("every code has PyTorch's value", "[fp8]") {
  for (int code = 0; code < 256; ++code) {
    const float expected = c10::Float8_e4m3fn(code, c10::Float8_e4m3fn::from_bits());
    REQUIRE((std::isnan(expected) ? std::isnan(op::fp8_value(code)) : op::fp8_value(code) == expected));
  }
}

TEST_CASE("a scale fills the range, and is the same before and after rounding to bf16", "[fp8]") {
  int wrong = 0;
  for (uint32_t bits = 0x20800000; bits < 0x7E800000; bits += 0x4000) {
    const auto largest = std::bit_cast<float>(bits);
    uint16_t rounded = 0;
    convert(&largest, DType::fp32, &rounded, DType::bf16, 1);
    const float scaled = from_bf16(rounded) / op::fp8_unit(largest);
    wrong += !(scaled > 224 && scaled <= 448);
  }
  CHECK(wrong == 0);
  CHECK(std::isnormal(1 / op::fp8_unit(0)));
}

TEST_CASE("a cast hides neither an infinity nor a NaN", "[fp8]") {
  for (const uint16_t broken : {0xFF80, 0x7FC0}) {
    const auto square = std::make_unique<Square>();
    square->values.fill(0x3F80);
    square->values[3 * edge + 5] = broken;
    on_every_backend(*square, [&] {
      CHECK(std::isnan(op::fp8_value(square->straight[3 * edge + 5])));
      CHECK(std::isnan(op::fp8_value(square->transposed[5 * edge + 3])));
    });
  }
}

TEST_CASE("the start-up check passes a sound back end, and names the fault of another", "[fp8]") {
  const auto host = open_cpu(1);
  Backend backend = backend_of(DeviceKind::cpu);
  CHECK(fp8_fault(*host, backend).empty());
  backend.gemm = [](const Gemm& gemm) {
    Gemm overwriting = gemm;
    overwriting.accumulate = gemm.accumulate && gemm.out.type != DType::fp32;
    cpu::multiply(overwriting);
  };
  CHECK(fp8_fault(*host, backend).starts_with("the check of fp8 GEMMs"));
  backend.gemm = [](const Gemm&) { throw Error("not supported"); };
  CHECK(fp8_fault(*host, backend) == "not supported");
}

}  // namespace trainer
