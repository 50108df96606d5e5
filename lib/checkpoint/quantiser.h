#pragma once

#include "checkpoint/sources.h"
#include "state/store.h"

namespace trainer {

/// Loads slices that rest in NF4. Their weights go to the device a band of rows at a time, and are quantised there.
class Quantiser {
 public:
  Quantiser(Device& device, const Kernels& kernels) : device_(device), kernels_(kernels) {}

  /// Reads only those bands whose codes or scales lie in the slice.
  void load(const Slice& slice, const ParamSpec& spec, const ParamSource& source);

 private:
  void reserve(int64_t elements);

  Device& device_;
  Kernels kernels_;
  int64_t capacity_ = 0;  ///< elements of a band
  Buffer on_host_, values_, codes_, scales_;
};

}  // namespace trainer
