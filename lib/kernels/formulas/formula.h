#pragma once

#include <atomic>
#include <cmath>

#include "device/tensor.h"

/// A kernel is a struct of operands with a formula, written once for every back end. It derives from one of the four
/// tags below, which picks the driver that owns its loops, loads, conversions, tails and threads.
///
/// A formula sees a few neighbouring columns at a time through a cursor `at`:
///   at.load(line), at.store(line, value)            values of any floating-point type, as a vector of fp32
///   at.load_bits(line), at.store_bits(line, bits)   8- or 16-bit words, as a vector of uint32
///   at.col, at.columns()                            the first column, and each lane's column as a vector of uint32
///   at.sparing_registers(f)                         f(at), or on a GPU f for one column after another; fp32 only
/// Vectors have arithmetic and comparisons, mix with scalars, and offer exp, ln, sin, sqrt, abs, max, select, bits_of,
/// from_bits.
namespace trainer::op {

struct Extent {
  int64_t rows = 0;
  int64_t cols = 0;
};

/// `apply(row, at)` runs once for every element of `extent()`.
struct Map {};

/// Such a map's `apply` returns the magnitudes of what it wrote, and the driver raises `*largest` to the greatest of
/// them, unless that pointer is null.
template <class Kernel>
concept Measures = std::is_base_of_v<Map, Kernel> && requires(Kernel kernel) { kernel.largest; };

/// An atomic maximum of numbers that are not negative.
TRAINER_HD void raise_to(float* largest, float magnitude) {
#ifdef __CUDA_ARCH__
  atomicMax(reinterpret_cast<int*>(largest), __float_as_int(magnitude));
#else
  const std::atomic_ref shared(*largest);
  float seen = shared.load();
  while (seen < magnitude && !shared.compare_exchange_weak(seen, magnitude)) {
  }
#endif
}

/// `apply(row, across)` runs once for every row. `across.sum(f)` and `across.max(f)` reduce `f(at)` over the row's
/// columns; `across.each(f)` visits them; `across.leads()` is true for the one thread that should write scalars.
struct PerRow {};

/// `term(row, at)` is summed over the rows into `out`, fp32 [1, cols], or added to it if `accumulate`.
struct PerColumn {};

/// `term(row, at)` is summed over everything and added to `*out`, a double.
struct Total {};

/// A run of elements.
struct Line {
  std::byte* data;
  DType type;
};

TRAINER_HD Line line(const Tensor& tensor, int64_t row = 0, int64_t col = 0) {
  return {tensor.address(row, col), tensor.type};
}

/// Row `row` of [tokens, heads * width] seen as [tokens * heads, width].
TRAINER_HD Line head_line(const Tensor& tensor, int64_t row, int heads, int64_t width) {
  if (heads == 1) return line(tensor, row);
  const auto index = static_cast<uint32_t>(row);
  return line(tensor, index / heads, index % heads * width);
}

template <class Cursor>
TRAINER_HD auto load_or_zero(const Cursor& at, const Tensor& tensor, int64_t row = 0) {
  return tensor ? at.load(line(tensor, row)) : typename Cursor::Value(0.0F);
}

/// 32 random bits for each index: MurmurHash3's finaliser, with half of the key mixed in before each multiplication.
template <class Bits>
TRAINER_HD Bits hashed(Bits index, uint64_t key) {
  Bits hash = index * 0x9E3779B9U + static_cast<uint32_t>(key);
  hash = (hash ^ (hash >> 16)) * 0x85EBCA6BU + static_cast<uint32_t>(key >> 32);
  hash = (hash ^ (hash >> 13)) * 0xC2B2AE35U;
  return hash ^ (hash >> 16);
}

// For cursors of one column.
TRAINER_HD float from_bits(uint32_t bits) { return __builtin_bit_cast(float, bits); }
TRAINER_HD float ln(float x) { return logf(x); }

/// The upper 23 bits, as a fraction in [0, 1).
template <class Bits>
TRAINER_HD auto unit_interval(Bits bits) {
  return from_bits((bits >> 9) | 0x3F800000U) - 1.0F;
}

}  // namespace trainer::op
