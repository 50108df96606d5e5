#pragma once

#include <hwy/highway.h>
// Highway's own order.
#include <hwy/contrib/math/math-inl.h>

#include "kernels/formulas/formula.h"

/// The values that formulas compute with on the CPU: one SIMD register of the instruction set being compiled.
namespace trainer::cpu::TRAINER_ISA {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
using Words = hn::ScalableTag<uint32_t>;
constexpr int64_t lanes = hn::MaxLanes(Floats{});

struct Mask {
  hn::Mask<Floats> raw;
};

struct Value {
  hn::Vec<Floats> raw;

  TRAINER_HD Value(hn::Vec<Floats> vector) : raw(vector) {}
  TRAINER_HD Value(float scalar) : raw(hn::Set(Floats{}, scalar)) {}
};

struct Bits {
  hn::Vec<Words> raw;

  TRAINER_HD Bits(hn::Vec<Words> vector) : raw(vector) {}
  TRAINER_HD Bits(uint32_t scalar) : raw(hn::Set(Words{}, scalar)) {}
};

TRAINER_HD Value operator+(Value a, Value b) { return hn::Add(a.raw, b.raw); }
TRAINER_HD Value operator-(Value a, Value b) { return hn::Sub(a.raw, b.raw); }
TRAINER_HD Value operator*(Value a, Value b) { return hn::Mul(a.raw, b.raw); }
TRAINER_HD Value operator/(Value a, Value b) { return hn::Div(a.raw, b.raw); }
TRAINER_HD Mask operator<(Value a, Value b) { return {hn::Lt(a.raw, b.raw)}; }
TRAINER_HD Value select(Mask mask, Value yes, Value no) { return hn::IfThenElse(mask.raw, yes.raw, no.raw); }
TRAINER_HD Value abs(Value a) { return hn::Abs(a.raw); }
TRAINER_HD Value max(Value a, Value b) { return hn::Max(a.raw, b.raw); }
TRAINER_HD Value sqrt(Value a) { return hn::Sqrt(a.raw); }
/// Within two units in the last place, and zero from -87 down. Highway's takes twice the instructions, and turns NaN
/// into zero, which would hide a broken model behind a finite loss.
TRAINER_HD Value exp(Value a) {
  constexpr float shifter = 0x1.8p23F;  // adding it leaves the nearest integer in the lowest bits
  const Value x = select(Value(88.0F) < a, 88.0F, a);
  const Value shifted = x * 1.44269504F + shifter;
  const Value n = shifted - shifter;
  const Value r = x - n * 0.693359375F + n * 2.12194440e-4F;
  const Value series =
      1.0F +
      r * (1.0F + r * (0.49999994F + r * (0.16666521F + r * (0.041668389F + r * (0.00836871F + r * 0.00138146F)))));
  const auto power = hn::ShiftLeft<23>(hn::Add(hn::BitCast(Words{}, shifted.raw), hn::Set(Words{}, 127)));
  return select(x < -87.0F, 0.0F, series * Value(hn::BitCast(Floats{}, power)));
}
TRAINER_HD Value ln(Value a) { return hn::Log(Floats{}, a.raw); }
TRAINER_HD Value sin(Value a) { return hn::Sin(Floats{}, a.raw); }
TRAINER_HD float first_lane(Value a) { return hn::GetLane(a.raw); }

TRAINER_HD Bits operator+(Bits a, Bits b) { return hn::Add(a.raw, b.raw); }
TRAINER_HD Bits operator-(Bits a, Bits b) { return hn::Sub(a.raw, b.raw); }
TRAINER_HD Bits operator*(Bits a, Bits b) { return hn::Mul(a.raw, b.raw); }
TRAINER_HD Bits operator&(Bits a, Bits b) { return hn::And(a.raw, b.raw); }
TRAINER_HD Bits operator|(Bits a, Bits b) { return hn::Or(a.raw, b.raw); }
TRAINER_HD Bits operator^(Bits a, Bits b) { return hn::Xor(a.raw, b.raw); }
TRAINER_HD Bits operator<<(Bits a, int by) { return hn::ShiftLeftSame(a.raw, by); }
TRAINER_HD Bits operator>>(Bits a, int by) { return hn::ShiftRightSame(a.raw, by); }
TRAINER_HD Mask operator==(Bits a, Bits b) { return {hn::RebindMask(Floats{}, hn::Eq(a.raw, b.raw))}; }
TRAINER_HD Mask operator<(Bits a, Bits b) { return {hn::RebindMask(Floats{}, hn::Lt(a.raw, b.raw))}; }
TRAINER_HD Bits bits_of(Value a) { return hn::BitCast(Words{}, a.raw); }
TRAINER_HD Value from_bits(Bits a) { return hn::BitCast(Floats{}, a.raw); }

TRAINER_HD op::Line floats_at(float* first) { return {reinterpret_cast<std::byte*>(first), DType::fp32}; }

enum class Fill { whole, partial };

/// A register's worth of columns from `col` on; a partial one covers only `count`.
template <Fill fill>
struct Cursor {
  using Value = TRAINER_ISA::Value;
  int64_t col;
  int64_t count = lanes;

  TRAINER_HD Bits columns() const { return hn::Iota(Words{}, 0) + Bits(static_cast<uint32_t>(col)).raw; }

  template <class Visit>
  TRAINER_HD void sparing_registers(Visit visit) const {
    visit(*this);
  }

  TRAINER_HD Value load(op::Line line) const {
    if (line.type == DType::fp32) [[likely]] {
      return read<float>(line);
    }
    if (line.type == DType::bf16) return from_bits(load_bits(line) << 16);
    return hn::PromoteTo(Floats{}, hn::BitCast(hn::Rebind<hwy::float16_t, Floats>{}, read<uint16_t>(line)));
  }

  TRAINER_HD void store(op::Line line, Value value) const {
    if (line.type == DType::fp32) [[likely]] {
      write<float>(line, value.raw);
    } else if (line.type == DType::bf16) {
      write<uint16_t>(line, narrowed<hwy::bfloat16_t>(value));
    } else {
      write<uint16_t>(line, narrowed<hwy::float16_t>(value));
    }
  }

  TRAINER_HD Bits load_bits(op::Line line) const {
    if (line.type == DType::uint8) return hn::PromoteTo(Words{}, read<uint8_t>(line));
    return hn::PromoteTo(Words{}, read<uint16_t>(line));
  }

  TRAINER_HD void store_bits(op::Line line, Bits bits) const {
    write<uint16_t>(line, hn::TruncateTo(hn::Rebind<uint16_t, Floats>{}, bits.raw));
  }

  TRAINER_HD void store_bytes(op::Line line, Bits bits) const {
    write<uint8_t>(line, hn::TruncateTo(hn::Rebind<uint8_t, Floats>{}, bits.raw));
  }

  /// `value`, with `neutral` in the lanes past the end.
  TRAINER_HD Value padded(Value value, float neutral) const {
    return fill == Fill::whole ? value : select(Mask{hn::FirstN(Floats{}, count)}, value, neutral);
  }

 private:
  template <class T>
  static TRAINER_HD auto narrowed(Value value) {
    return hn::BitCast(hn::Rebind<uint16_t, Floats>{}, hn::DemoteTo(hn::Rebind<T, Floats>{}, value.raw));
  }

  template <class T>
  TRAINER_HD auto read(op::Line line) const {
    const hn::Rebind<T, Floats> tag;
    const T* from = reinterpret_cast<const T*>(line.data) + line.offset + col;
    return fill == Fill::whole ? hn::LoadU(tag, from) : hn::LoadN(tag, from, count);
  }

  template <class T, class Vector>
  TRAINER_HD void write(op::Line line, Vector vector) const {
    const hn::Rebind<T, Floats> tag;
    T* to = reinterpret_cast<T*>(line.data) + line.offset + col;
    fill == Fill::whole ? hn::StoreU(vector, tag, to) : hn::StoreN(vector, tag, to, count);
  }
};

template <class Visit>
TRAINER_HD void visit_columns(int64_t begin, int64_t end, Visit visit) {
  int64_t col = begin;
  for (; col + lanes <= end; col += lanes) visit(Cursor<Fill::whole>{col});
  if (col < end) visit(Cursor<Fill::partial>{col, end - col});
}

}  // namespace trainer::cpu::TRAINER_ISA
