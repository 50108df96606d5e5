#pragma once

#include <cstring>

#include "kernels/formulas/formula.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define TRAINER_UNROLL _Pragma("unroll")
#else
#define TRAINER_UNROLL
#endif

/// The values that formulas compute with on a GPU: a thread's eight neighbouring columns, which make one 16-byte access
/// in a 16-bit type. The host compiles this too, for the tests that run the drivers on host threads.
namespace trainer::cuda {

constexpr int lanes = 8;

template <class T>
struct Pack {
  T lane[lanes];

  Pack() = default;
  TRAINER_HD Pack(T scalar) {
    TRAINER_UNROLL
    for (int i = 0; i < lanes; ++i) lane[i] = scalar;
  }
};

using Value = Pack<float>;
using Bits = Pack<uint32_t>;
using Mask = Pack<bool>;

template <class Function>
TRAINER_HD auto by_lane(Function function) {
  Pack<decltype(function(0))> result;
  TRAINER_UNROLL
  for (int i = 0; i < lanes; ++i) result.lane[i] = function(i);
  return result;
}

template <class To, class From>
TRAINER_HD To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

#ifdef __CUDACC__
TRAINER_HD float widen_fp16(uint16_t bits) { return __half2float(same_bits<__half_raw>(bits)); }
TRAINER_HD uint16_t narrow_fp16(float x) { return __half_raw(__float2half_rn(x)).x; }
TRAINER_HD uint16_t narrow_bf16(float x) { return __nv_bfloat16_raw(__float2bfloat16_rn(x)).x; }
#else
inline float widen_fp16(uint16_t bits) { return same_bits<_Float16>(bits); }
inline uint16_t narrow_fp16(float x) { return same_bits<uint16_t>(static_cast<_Float16>(x)); }
inline uint16_t narrow_bf16(float x) {
  uint16_t bits = 0;
  convert(&x, DType::fp32, &bits, DType::bf16, 1);
  return bits;
}
#endif

// clang-format off
TRAINER_HD Value operator+(Value a, Value b) { return by_lane([&](int i) { return a.lane[i] + b.lane[i]; }); }
TRAINER_HD Value operator-(Value a, Value b) { return by_lane([&](int i) { return a.lane[i] - b.lane[i]; }); }
TRAINER_HD Value operator*(Value a, Value b) { return by_lane([&](int i) { return a.lane[i] * b.lane[i]; }); }
TRAINER_HD Value operator/(Value a, Value b) { return by_lane([&](int i) { return a.lane[i] / b.lane[i]; }); }
TRAINER_HD Mask operator<(Value a, Value b) { return by_lane([&](int i) { return a.lane[i] < b.lane[i]; }); }
TRAINER_HD Value abs(Value a) { return by_lane([&](int i) { return fabsf(a.lane[i]); }); }
TRAINER_HD Value max(Value a, Value b) { return by_lane([&](int i) { return fmaxf(a.lane[i], b.lane[i]); }); }
TRAINER_HD Value sqrt(Value a) { return by_lane([&](int i) { return sqrtf(a.lane[i]); }); }
TRAINER_HD Value exp(Value a) { return by_lane([&](int i) { return expf(a.lane[i]); }); }
TRAINER_HD float first_lane(Value a) { return a.lane[0]; }
TRAINER_HD Value select(Mask mask, Value yes, Value no) {
  return by_lane([&](int i) { return mask.lane[i] ? yes.lane[i] : no.lane[i]; });
}

TRAINER_HD Bits operator+(Bits a, Bits b) { return by_lane([&](int i) { return a.lane[i] + b.lane[i]; }); }
TRAINER_HD Bits operator-(Bits a, Bits b) { return by_lane([&](int i) { return a.lane[i] - b.lane[i]; }); }
TRAINER_HD Bits operator*(Bits a, Bits b) { return by_lane([&](int i) { return a.lane[i] * b.lane[i]; }); }
TRAINER_HD Bits operator&(Bits a, Bits b) { return by_lane([&](int i) { return a.lane[i] & b.lane[i]; }); }
TRAINER_HD Bits operator|(Bits a, Bits b) { return by_lane([&](int i) { return a.lane[i] | b.lane[i]; }); }
TRAINER_HD Bits operator^(Bits a, Bits b) { return by_lane([&](int i) { return a.lane[i] ^ b.lane[i]; }); }
TRAINER_HD Bits operator<<(Bits a, int by) { return by_lane([&](int i) { return a.lane[i] << by; }); }
TRAINER_HD Bits operator>>(Bits a, int by) { return by_lane([&](int i) { return a.lane[i] >> by; }); }
TRAINER_HD Mask operator==(Bits a, Bits b) { return by_lane([&](int i) { return a.lane[i] == b.lane[i]; }); }
TRAINER_HD Mask operator<(Bits a, Bits b) { return by_lane([&](int i) { return a.lane[i] < b.lane[i]; }); }
TRAINER_HD Bits bits_of(Value a) { return by_lane([&](int i) { return same_bits<uint32_t>(a.lane[i]); }); }
TRAINER_HD Value from_bits(Bits a) { return by_lane([&](int i) { return same_bits<float>(a.lane[i]); }); }
// clang-format on

/// A cursor whose values are plain scalars. It reads and writes only fp32.
struct OneColumn {
  int64_t col;

  TRAINER_HD uint32_t columns() const { return static_cast<uint32_t>(col); }
  TRAINER_HD float load(op::Line line) const { return reinterpret_cast<const float*>(line.data)[col]; }
  TRAINER_HD void store(op::Line line, float value) const { reinterpret_cast<float*>(line.data)[col] = value; }
};

/// `count` columns from `col` on. Eight aligned ones move in wide accesses; any others one by one.
struct Cursor {
  using Value = cuda::Value;
  int64_t col;
  int count;

  static TRAINER_HD Cursor of_pack(int64_t pack, int64_t cols) {
    const int64_t left = cols - pack * lanes;
    return {pack * lanes, left < lanes ? static_cast<int>(left) : lanes};
  }

  TRAINER_HD Bits columns() const {
    return by_lane([&](int i) { return static_cast<uint32_t>(col + i); });
  }

  template <class Visit>
  TRAINER_HD void sparing_registers(Visit visit) const {
    for (int i = 0; i < count; ++i) visit(OneColumn{col + i});
  }

  TRAINER_HD Value load(op::Line line) const {
    if (line.type == DType::fp32) return read<float>(line);
    const Pack<uint16_t> narrow = read<uint16_t>(line);
    if (line.type == DType::fp16) return by_lane([&](int i) { return widen_fp16(narrow.lane[i]); });
    return by_lane([&](int i) { return same_bits<float>(uint32_t{narrow.lane[i]} << 16); });
  }

  TRAINER_HD void store(op::Line line, Value value) const {
    if (line.type == DType::fp32) {
      write(line, value);
    } else if (line.type == DType::fp16) {
      write(line, by_lane([&](int i) { return narrow_fp16(value.lane[i]); }));
    } else {
      write(line, by_lane([&](int i) { return narrow_bf16(value.lane[i]); }));
    }
  }

  TRAINER_HD Bits load_bits(op::Line line) const {
    return line.type == DType::uint8 ? extended(read<uint8_t>(line)) : extended(read<uint16_t>(line));
  }

  TRAINER_HD void store_bits(op::Line line, Bits bits) const {
    write(line, by_lane([&](int i) { return static_cast<uint16_t>(bits.lane[i]); }));
  }

  /// Folds the lanes within the row into `total`.
  template <class Join>
  TRAINER_HD float fold(float total, Value value, Join join) const {
    TRAINER_UNROLL
    for (int i = 0; i < lanes; ++i) total = i < count ? join(total, value.lane[i]) : total;
    return total;
  }

 private:
  template <class T>
  struct alignas(sizeof(T) == 1 ? 8 : 16) Aligned {
    Pack<T> pack;
  };

  template <class T>
  static TRAINER_HD Bits extended(Pack<T> narrow) {
    return by_lane([&](int i) { return uint32_t{narrow.lane[i]}; });
  }

  template <class T>
  TRAINER_HD bool is_wide(const T* address) const {
    return count == lanes && reinterpret_cast<uintptr_t>(address) % alignof(Aligned<T>) == 0;
  }

  template <class T>
  TRAINER_HD Pack<T> read(op::Line line) const {
    const T* from = reinterpret_cast<const T*>(line.data) + col;
    if (!is_wide(from)) return by_lane([&](int i) { return i < count ? from[i] : T{}; });
    const Aligned<T> whole = *reinterpret_cast<const Aligned<T>*>(from);
    return whole.pack;
  }

  template <class T>
  TRAINER_HD void write(op::Line line, Pack<T> pack) const {
    T* to = reinterpret_cast<T*>(line.data) + col;
    if (is_wide(to)) {
      *reinterpret_cast<Aligned<T>*>(to) = Aligned<T>{pack};
      return;
    }
    TRAINER_UNROLL
    for (int i = 0; i < lanes; ++i) {
      if (i < count) to[i] = pack.lane[i];
    }
  }
};

}  // namespace trainer::cuda
