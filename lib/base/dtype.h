#pragma once

#include <cstdint>
#include <string_view>

#include "base/host_device.h"

namespace trainer {

/// The last two are the 8-bit floating-point types, named by their bits of exponent and of mantissa.
enum class DType : uint8_t { fp32, bf16, fp16, fp64, int32, int16, uint8, e4m3, e5m2 };

TRAINER_HD constexpr int64_t size_of(DType type) {
  if (type == DType::fp64) return 8;
  if (type == DType::fp32 || type == DType::int32) return 4;
  return type >= DType::uint8 ? 1 : 2;
}

std::string_view name_of(DType type);

/// Converts `count` values in host memory, rounding to nearest even. The types are equal, or both floating-point.
/// The pointers need no alignment.
void convert(const void* from, DType from_type, void* to, DType to_type, int64_t count);

}  // namespace trainer
