#pragma once

#include "state/store.h"

namespace trainer {

/// What is kept for each trained weight.
enum class Field { master, first_moment, second_moment, gradient };

/// Moves slices of the store to and from fp32 values on the host, a slab at a time, on one stream.
class Staging {
 public:
  static constexpr int64_t slab = int64_t{1} << 21;  ///< elements
  static constexpr int64_t bytes = slab * 4;         ///< that it takes of each of the two memories

  Staging(Device& device, const Kernels& kernels);

  /// `produce(elements, values)` fills in each slab.
  void write(const Slice& slice, Field field, const std::function<void(Range, float*)>& produce);
  /// `consume(elements, values)` gets each slab.
  void read(const Slice& slice, Field field, const std::function<void(Range, const float*)>& consume);

 private:
  void move(const Slice& slab_slice, Field field, op::CopyMaster::Direction direction);

  Kernels kernels_;
  Buffer on_host_, on_device_;
};

}  // namespace trainer
