#pragma once

#include "kernels/cuda/packs.h"

/// How a GPU's thread reaches its columns.
namespace trainer::cuda {

/// A cursor whose values are plain scalars. It reads and writes only fp32.
struct OneColumn {
  int64_t col;

  TRAINER_HD uint32_t columns() const { return static_cast<uint32_t>(col); }
  TRAINER_HD float load(op::Line line) const { return reinterpret_cast<const float*>(line.data)[line.offset + col]; }
  TRAINER_HD void store(op::Line line, float value) const {
    reinterpret_cast<float*>(line.data)[line.offset + col] = value;
  }
};

/// `count` columns from `col` on, of any type. Eight aligned ones move in wide accesses; any others one by one.
struct Cursor {
  using Value = cuda::Value;
  static constexpr int slot = 0;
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

  TRAINER_HD void store_bytes(op::Line line, Bits bits) const {
    write(line, by_lane([&](int i) { return static_cast<uint8_t>(bits.lane[i]); }));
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
    const T* from = reinterpret_cast<const T*>(line.data) + line.offset + col;
    if (!is_wide(from)) return by_lane([&](int i) { return i < count ? from[i] : T{}; });
    const Aligned<T> whole = *reinterpret_cast<const Aligned<T>*>(from);
    return whole.pack;
  }

  template <class T>
  TRAINER_HD void write(op::Line line, Pack<T> pack) const {
    T* to = reinterpret_cast<T*>(line.data) + line.offset + col;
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

/// Eight values of a 16-bit type, as they lie in memory.
struct alignas(16) Narrow {
  uint32_t pairs[lanes / 2];
};

/// The packs of a row that one thread holds.
constexpr int slots = 2;

struct Held {
  Narrow packs[slots];
};

/// Eight columns of lines that all have one 16-bit type, or are FloatLines, and are aligned to 16 bytes. Nothing is
/// tested here: see `common_type`.
template <DType of>
struct TypedCursor {
  using Value = cuda::Value;
  static constexpr DType type = of;
  static constexpr int count = lanes;
  int32_t col;
  int slot = 0;  ///< in a Held

  static TRAINER_HD TypedCursor of_pack(int64_t pack, int64_t /*cols*/) { return {static_cast<int32_t>(pack) * lanes}; }

  TRAINER_HD Bits columns() const {
    return by_lane([&](int i) { return static_cast<uint32_t>(col + i); });
  }

  TRAINER_HD Narrow read_or_zero(op::Line line) const {
    Narrow narrow{};
    if (line) narrow = *place<Narrow, uint16_t>(line);
    return narrow;
  }

  TRAINER_HD Value load(op::Line line) const { return widened(*place<Narrow, uint16_t>(line)); }
  TRAINER_HD Value load(const Held& held) const { return widened(held.packs[slot]); }
  TRAINER_HD Value load(op::FloatLine line) const {
    const Quad low = place<Quad, float>(line)[0];
    const Quad high = place<Quad, float>(line)[1];
    const float values[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    return by_lane([&](int i) { return values[i]; });
  }
  TRAINER_HD Value load_or_zero(op::Line line) const { return widened(read_or_zero(line)); }
  TRAINER_HD Value load_or_zero(const Held& held) const { return load(held); }

  TRAINER_HD void store(op::FloatLine line, Value value) const {
    const float* v = value.lane;
    place<Quad, float>(line)[0] = Quad{v[0], v[1], v[2], v[3]};
    place<Quad, float>(line)[1] = Quad{v[4], v[5], v[6], v[7]};
  }
  TRAINER_HD void store(op::Line line, Value value) const {
    Narrow narrow;
    TRAINER_UNROLL
    for (int i = 0; i < lanes; i += 2) narrow.pairs[i / 2] = narrow_pair<type>(value.lane[i], value.lane[i + 1]);
    *place<Narrow, uint16_t>(line) = narrow;
  }

  template <class Join>
  static TRAINER_HD float fold(float total, Value value, Join join) {
    return Cursor{0, lanes}.fold(total, value, join);
  }

 private:
  struct alignas(16) Quad {
    float x, y, z, w;
  };

  template <class Whole, class Element>
  TRAINER_HD Whole* place(op::Line line) const {
    return reinterpret_cast<Whole*>(reinterpret_cast<Element*>(line.data) + line.offset + col);
  }

  static TRAINER_HD Value widened(Narrow narrow) {
    return by_lane([&](int i) {
      const uint32_t pair = narrow.pairs[i / 2];
      if constexpr (type == DType::fp16) {
        return widen_fp16(static_cast<uint16_t>(i % 2 == 0 ? pair : pair >> 16));
      } else {
        return same_bits<float>(i % 2 == 0 ? pair << 16 : pair & 0xFFFF0000U);
      }
    });
  }
};

}  // namespace trainer::cuda
