#pragma once

#include <cstring>

#include "kernels/formulas/formula.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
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

TRAINER_HD Value approximate_exp(Value a) {
#ifdef __CUDA_ARCH__
  return by_lane([&](int i) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(a.lane[i] * 1.44269504F));
    return result;
  });
#else
  return exp(a);
#endif
}

TRAINER_HD Value approximate_reciprocal(Value a) {
#ifdef __CUDA_ARCH__
  return by_lane([&](int i) {
    float result;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(a.lane[i]));
    return result;
  });
#else
  return 1.0F / a;
#endif
}

/// Two values in a 16-bit type, the first in the lower half.
template <DType type>
TRAINER_HD uint32_t narrow_pair(float first, float second) {
#ifdef __CUDACC__
  if constexpr (type == DType::fp16) {
    const __half2_raw pair = __floats2half2_rn(first, second);
    return pair.x | uint32_t{pair.y} << 16;
  } else {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(first, second);
    return pair.x | uint32_t{pair.y} << 16;
  }
#else
  const auto narrow = type == DType::fp16 ? narrow_fp16 : narrow_bf16;
  return narrow(first) | uint32_t{narrow(second)} << 16;
#endif
}

}  // namespace trainer::cuda
