#pragma once

#include "state/store.h"

namespace trainer {

/// What is kept for each trained weight.
enum class Field { master, first_moment, second_moment };

/// The narrowest type that holds the field's values exactly.
DType type_of(const Slice& slice, Field field);

/// Moves slices of the store to and from fp32 values on the host, a slab at a time, on one stream.
class Staging {
 public:
  static constexpr int64_t slab = int64_t{1} << 20;  ///< elements
  static constexpr int64_t bytes = slab * 4;         ///< that it takes of each of the two memories

  Staging(Device& device, const Kernels& kernels);

  /// `produce(elements, values)` fills in each slab.
  void write(const Slice& slice, Field field, const std::function<void(Range, float*)>& produce);
  /// Into any host memory.
  void read(const Slice& slice, Field field, float* out);

 private:
  void move(const Slice& slab_slice, Field field, op::CopyMaster::Direction direction, void* on_host);

  Device& device_;
  Kernels kernels_;
  Buffer on_host_, on_device_;
  std::array<Buffer, 2> for_offloaded_;  ///< made when first needed
};

}  // namespace trainer
