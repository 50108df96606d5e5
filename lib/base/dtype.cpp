#include "base/dtype.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "base/error.h"

namespace trainer {
namespace {

struct BFloat16 {
  uint16_t bits = 0;

  BFloat16() = default;
  explicit BFloat16(float value) {
    const auto word = std::bit_cast<uint32_t>(value);
    bits = std::isnan(value) ? 0x7FC0 : (word + 0x7FFF + (word >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

template <class Function>
void with_float_type(DType type, Function function) {
  if (type == DType::fp32) return function(float{});
  if (type == DType::bf16) return function(BFloat16{});
  if (type == DType::fp16) return function(_Float16{});
  ensure(type == DType::fp64, "only floating-point types are converted");
  function(double{});
}

}  // namespace

std::string_view name_of(DType type) {
  constexpr std::array names{"fp32", "bf16", "fp16", "fp64", "int32", "int16", "uint8", "e4m3", "e5m2"};
  return names.at(static_cast<size_t>(type));
}

// Without F16C, each fp16 value costs a library call.
#if defined(__x86_64__) && !defined(__clang__)
[[gnu::flatten, gnu::target_clones("arch=x86-64-v3", "default")]]
#endif
void convert(const void* from, DType from_type, void* to, DType to_type, int64_t count) {
  if (count == 0) return;
  if (from_type == to_type) {
    std::memcpy(to, from, count * size_of(to_type));
    return;
  }
  with_float_type(from_type, [&]<class From>(From source) {
    with_float_type(to_type, [&]<class To>(To result) {
      for (int64_t i = 0; i < count; ++i) {
        std::memcpy(&source, static_cast<const std::byte*>(from) + i * sizeof(From), sizeof(From));
        result = static_cast<To>(static_cast<float>(source));
        std::memcpy(static_cast<std::byte*>(to) + i * sizeof(To), &result, sizeof(To));
      }
    });
  });
}

}  // namespace trainer
