#pragma once

#include <bit>

#include "kernels/formulas/formula.h"

/// Matrices in e4m3, with one scale each. The scale is a power of two, so a value is rounded only once, and alike under
/// any scale that leaves it a normal number.
namespace trainer::op {

/// cuBLASLt wants the rows of an fp8 matrix, and their length, in multiples of this.
constexpr int64_t fp8_alignment = 16;

/// In device memory. Whoever writes the matrix raises `largest` from zero, and the cast derives `unit` from it.
struct alignas(fp8_alignment) Fp8Scale {
  float unit;  ///< what a code of 1.0 stands for
  float largest;
};

/// The least power of two that brings `largest`, as bf16 rounds it, within e4m3's 448. It is NaN for an infinity, which
/// a cast would otherwise hide by saturating.
TRAINER_HD float fp8_unit(float largest) {
  if (!(largest < 0x1p127F)) return NAN;
  const uint32_t exponent = (std::bit_cast<uint32_t>(largest) + 0x1F7FFFU) >> 23;
  return std::bit_cast<float>(((exponent < 64 ? 64 : exponent) - 8) << 23);
}

/// The nearest e4m3 code, or the even one of two. NaN, and all that lies above 464, gives the code of NaN.
template <class Value>
TRAINER_HD auto fp8_code(Value x) {
  const Value size = select(abs(x) < 480.0F, abs(x), Value(480.0F));
  const auto binade = bits_of(max(size, Value(0x1p-6F))) & 0x7F800000U;
  // The sum with a number 2^20 times as large keeps three bits of the mantissa.
  const auto large = binade + (20U << 23);
  const auto steps = bits_of(size + from_bits(large)) - large;
  return ((binade >> 20) - (121U << 3) + steps) | ((bits_of(x) >> 24) & 0x80U);
}

inline float fp8_value(uint8_t code) {
  const int exponent = code >> 3 & 15;
  const int steps = (code & 7) + (exponent > 0 ? 8 : 0);
  const float size = (code & 0x7F) == 0x7F ? NAN : std::ldexp(static_cast<float>(steps), std::max(exponent, 1) - 10);
  return code < 0x80 ? size : -size;
}

/// For a tensor whose writer could not measure it. The same pass fills `copy`, if that is present.
struct Amax : Map {
  Tensor x;
  float* largest = nullptr;
  Tensor copy;

  Extent extent() const { return {x.rows, x.cols}; }
  template <class Cursor>
  TRAINER_HD auto apply(int64_t row, const Cursor& at) const {
    const auto value = at.load(line(x, row));
    if (copy) at.store(line(copy, row), value);
    return abs(value);
  }
};

/// Reads `x` once, and writes its codes either way round or both. Each back end has a driver for this kernel alone.
/// All rows, and their lengths, are aligned to 16 bytes.
struct CastFp8 {
  Tensor x;  ///< bf16
  Fp8Scale* scale = nullptr;
  Tensor straight;    ///< like x
  Tensor transposed;  ///< [x.cols, x.rows rounded up to `fp8_alignment`]; the columns beyond x.rows become zero

  Extent extent() const { return {round_up(x.rows, fp8_alignment), x.cols}; }
};

}  // namespace trainer::op
