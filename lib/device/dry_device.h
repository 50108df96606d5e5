#pragma once

#include <deque>

#include "device/device.h"

namespace trainer {

/// One direction of an attention kernel.
struct AttentionSpeed {
  double share = 1;       ///< of `Speeds::attention`, that its GEMMs reach
  double passes = 0;      ///< its traffic, in sizes of the queries
  double wide_heads = 1;  ///< how many times slower heads of more than 128 are, for want of registers
};

/// What a rank can be expected to sustain, in operations or bytes a second.
struct Speeds {
  double gemms = 1;
  double attention = 1;
  double half_speed_edge = 0;  ///< a GEMM whose shortest edge is this long runs at half the speed
  double memory = 1;
  double link = 1;     ///< to the ranks of the same host
  double network = 1;  ///< to those of others
  double offload_buffer = 1;
  double latency = 0;              ///< seconds for each kernel
  double fp8_gain = 1;             ///< how many times faster GEMMs are in fp8
  double gemm_latency = 0;         ///< further seconds for each GEMM, whose first and last tiles leave cores idle
  double accumulation_passes = 0;  ///< over its output, that `+=` costs a GEMM beyond reading and writing it
  double host_latency = 0;         ///< seconds that the host takes to launch a kernel
  double half_speed_head = 0;      ///< at this head size, the softmax takes as long as attention's GEMMs
  std::array<AttentionSpeed, 2> attention_directions;  ///< forward and backward

  /// How long the work takes on the device.
  double seconds_of(const Effort& effort) const;
};

/// A device that runs nothing and hands out addresses without memory, but keeps count, and keeps each stream's time.
/// Running the real code on it gives the forecast.
class DryDevice : public Device {
 public:
  explicit DryDevice(DeviceKind imitated, const Speeds& speeds = {});

  DeviceKind kind() const override { return kind_; }
  std::string name() const override { return "dry"; }
  bool is_dry() const override { return true; }
  Buffer allocate(int64_t bytes, Tier tier) override;
  int64_t available_memory() const override { return 0; }
  int64_t peak_memory() const override { return allocated_; }

  /// The sum of all work so far; of `temporary_bytes`, the largest.
  const Effort& effort() const { return effort_; }
  /// When the last stream finishes.
  double seconds() const { return finish_; }

 private:
  class Timeline;

  DeviceKind kind_;
  Speeds speeds_;
  int64_t allocated_ = 0;
  Effort effort_;
  double finish_ = 0;
  double host_ = 0;            ///< when the host can launch the next kernel
  std::deque<double> queued_;  ///< when each of the latest kernels ends
};

}  // namespace trainer
