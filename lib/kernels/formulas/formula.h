#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>

#include "device/tensor.h"

#ifdef __CUDA_ARCH__
#define TRAINER_PRAGMA(words) _Pragma(#words)
#define TRAINER_UNROLL _Pragma("unroll")
#define TRAINER_UNROLL_BY(count) TRAINER_PRAGMA(unroll count)
#else
#define TRAINER_UNROLL
#define TRAINER_UNROLL_BY(count)
#endif

/// A kernel is a struct of operands with a formula, written once for every back end. It derives from one of the four
/// tags below, which picks the driver that owns its loops, loads, conversions, tails and threads.
///
/// A formula sees a few neighbouring columns at a time through a cursor `at`:
///   at.load(line), at.store(line, value)            values of any floating-point type, as a vector of fp32
///   at.load_bits(line)                              8- or 16-bit words, as a vector of uint32
///   at.store_bits(line, bits), at.store_bytes(...)  likewise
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
concept TracksAmax = std::is_base_of_v<Map, Kernel> && requires(Kernel kernel) { kernel.largest; };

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
/// columns, and so does `across.log_sum_exp(f)`; `across.each(f)` visits them; `across.leads()` is true for the one
/// thread that should write scalars. `across.hold(line)` is the line, in registers where the driver can keep it there.
struct PerRow {};

/// `term(row, at)` is summed over the rows of `part(i)` into row i of `out`, fp32, or added to it if `accumulate`.
struct PerColumn {};

/// `term(row, at)` is summed over everything and added to `*out`, a double; with `by_row`, each row to `out[row]`.
struct Total {};

/// A run of elements, `offset` of them after `data`. That of an absent tensor is absent.
struct Line {
  std::byte* data;
  DType type;
  int64_t offset = 0;

  TRAINER_HD explicit operator bool() const { return data != nullptr; }
};

/// One that is fp32 whatever the type of the step.
struct FloatLine : Line {};

TRAINER_HD Line line(const Tensor& tensor, int64_t row = 0, int64_t col = 0) {
  return {tensor.data, tensor.type, row * tensor.stride + col};
}

TRAINER_HD FloatLine floats(const Tensor& tensor, int64_t row = 0, int64_t col = 0) {
  return {{tensor.data, DType::fp32, row * tensor.stride + col}};
}

/// Row `row` of [tokens, heads * width] seen as [tokens * heads, width].
TRAINER_HD Line head_line(const Tensor& tensor, int64_t row, int heads, int64_t width) {
  int64_t col = 0;
  if (heads > 1) {
    col = static_cast<uint32_t>(row) % heads * width;
    row = static_cast<uint32_t>(row) / heads;
  }
  return line(tensor, row, col);
}

/// A GPU's cursor for one 16-bit type. It loads without branches, and has the hardware's approximate exp and 1 / x,
/// whose errors are thousands of times smaller than the rounding of the result.
template <class Cursor>
concept Typed = requires { Cursor::type; };

template <class Cursor, class Source>
TRAINER_HD auto load_or_zero(const Cursor& at, const Source& source) {
  if constexpr (Typed<Cursor>) {
    return at.load_or_zero(source);
  } else {
    return source ? at.load(source) : typename Cursor::Value(0.0F);
  }
}

template <class Cursor, class Value>
TRAINER_HD Value exp_for(const Cursor& /*at*/, Value x) {
  if constexpr (Typed<Cursor>) {
    return approximate_exp(x);
  } else {
    return exp(x);
  }
}

template <class Cursor, class Value>
TRAINER_HD Value reciprocal_for(const Cursor& /*at*/, Value x) {
  if constexpr (Typed<Cursor>) {
    return approximate_reciprocal(x);
  } else {
    return 1.0F / x;
  }
}

/// Run `index` of `each` rows, among `rows`. The last runs may be short or empty.
TRAINER_HD Range run_of_rows(int64_t rows, int64_t each, int64_t index) {
  return {std::min(index * each, rows), std::min((index + 1) * each, rows)};
}

/// Where records lie in an operand that has a micro-batch's rows from `first` on.
struct RecordRows {
  Tensor starts;  ///< int32 [1, records + 1]
  int64_t first = 0;

  TRAINER_HD Range among(int64_t rows, int64_t record) const {
    const auto place = [&](int64_t i) { return std::clamp<int64_t>(starts.at<int32_t>(0, i) - first, 0, rows); };
    return {place(record), place(record + 1)};
  }
};

/// A Map or PerRow kernel with a member `sums` of this type also sums two values down its columns, while it has them at
/// hand. Its `apply` takes a third argument, and calls `add(0 or 1, at, value)` on it. The rows are cut into equal
/// runs, each of which is summed into its own row of the result, so the sums have a fixed order.
struct ColumnSums {
  Tensor of[2];  ///< fp32 [parts, cols]; either may be absent

  TRAINER_HD int64_t parts() const { return of[0] ? of[0].rows : of[1].rows; }
};

template <class Kernel>
concept SumsColumns = requires(Kernel kernel) { kernel.sums.parts(); };

struct NoSums {
  template <class Cursor, class Value>
  TRAINER_HD void add(int /*which*/, const Cursor& /*at*/, Value /*value*/) const {}
};

/// Adds straight to a part's row, after `clear`.
struct SumsInMemory {
  const ColumnSums& sums;
  int64_t part;

  template <class Cursor>
  TRAINER_HD void clear(const Cursor& at) const {
    for (const Tensor& sum : sums.of) {
      if (sum) at.store(floats(sum, part), 0.0F);
    }
  }
  template <class Cursor, class Value>
  TRAINER_HD void add(int which, const Cursor& at, Value value) const {
    const FloatLine sum = floats(sums.of[which], part);
    if (sum) at.store(sum, at.load(sum) + value);
  }
};

/// How drivers call a Map or PerRow kernel; `columns` is its cursor or its `across`.
template <class Kernel, class Columns, class Sums = NoSums>
TRAINER_HD auto apply_to(const Kernel& kernel, int64_t row, const Columns& columns, Sums&& sums = {}) {
  if constexpr (SumsColumns<Kernel>) {
    return kernel.apply(row, columns, sums);
  } else {
    return kernel.apply(row, columns);
  }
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
TRAINER_HD uint32_t bits_of(float x) { return __builtin_bit_cast(uint32_t, x); }
TRAINER_HD float select(bool which, float yes, float no) { return which ? yes : no; }
TRAINER_HD float ln(float x) { return logf(x); }

/// The upper 23 bits, as a fraction in [0, 1).
template <class Bits>
TRAINER_HD auto unit_interval(Bits bits) {
  return from_bits((bits >> 9) | 0x3F800000U) - 1.0F;
}

}  // namespace trainer::op
