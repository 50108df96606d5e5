#include "device/dry_device.h"

#include <cmath>

namespace trainer {
namespace {

struct Moment : Event::Marker {
  explicit Moment(double at) : seconds(at) {}
  void synchronize() override {}
  double seconds_since(const Marker& earlier) const override {
    return seconds - static_cast<const Moment&>(earlier).seconds;
  }

  double seconds;
};

/// The kernels that a host can have launched before it must wait for the oldest.
constexpr size_t launch_queue = 1024;

double over(int64_t amount, double speed) { return static_cast<double>(amount) / speed; }

/// A GEMM computes while it loads, but not where the two rates are close: hence neither the larger time nor the sum.
double gemm_seconds(const Speeds& speeds, const Effort& effort) {
  const double slowdown = 1 + speeds.half_speed_edge / static_cast<double>(std::max<int64_t>(effort.shortest_edge, 1));
  const double computing = effort.gemm_flops * slowdown / (speeds.gemms * (effort.in_fp8 ? speeds.fp8_gain : 1));
  const double moving = over(effort.memory_bytes, speeds.memory) +
                        speeds.accumulation_passes * over(effort.accumulated_bytes, speeds.memory);
  return speeds.gemm_latency + std::hypot(computing, moving);
}

double attention_seconds(const Speeds& speeds, const Effort& effort) {
  const AttentionSpeed& kernel = speeds.attention_directions.at(effort.is_backward ? 1 : 0);
  const double slowdown = (1 + speeds.half_speed_head / static_cast<double>(std::max<int64_t>(effort.head_size, 1))) *
                          (effort.head_size > 128 ? kernel.wide_heads : 1);
  return (effort.attention_flops + effort.masked_flops) * slowdown / (kernel.share * speeds.attention) +
         kernel.passes * over(effort.query_bytes, speeds.memory);
}

}  // namespace

double Speeds::seconds_of(const Effort& effort) const {
  if (effort.gemm_flops > 0) return latency + gemm_seconds(*this, effort);
  if (effort.attention_flops > 0) return latency + attention_seconds(*this, effort);
  return latency + over(effort.memory_bytes, memory) + over(effort.link_bytes, link) +
         over(effort.network_bytes, network) + over(effort.offload_bytes, offload_buffer);
}

class DryDevice::Timeline : public Stream {
 public:
  explicit Timeline(DryDevice& device) : device_(device) {}

  bool dry_run(const Effort& effort) override {
    const Speeds& speeds = device_.speeds_;
    launch_for(speeds.seconds_of(effort));
    // On the CPU, the cores that compute also do all copying. `compute()` may be a stream in front of theirs.
    if (auto& compute = static_cast<Timeline&>(*device_.streams_[static_cast<size_t>(Lane::compute)]);
        device_.kind_ == DeviceKind::cpu && &compute != this) {
      compute.advance(over(effort.link_bytes, speeds.link) +
                      over(effort.memory_bytes + 2 * effort.offload_bytes, speeds.memory));
    }
    Effort& total = device_.effort_;
    total.link_bytes += effort.link_bytes;
    total.network_bytes += effort.network_bytes;
    total.offload_bytes += effort.offload_bytes;
    total.memory_bytes += effort.memory_bytes;
    total.gemm_flops += effort.gemm_flops;
    total.attention_flops += effort.attention_flops;
    total.temporary_bytes = std::max(total.temporary_bytes, effort.temporary_bytes);
    return true;
  }

  void submit(std::function<void()> /*work*/) override {}
  void call(std::function<void()> /*work*/) override {}
  void copy(void* /*to*/, const void* /*from*/, int64_t bytes) override { dry_run({.memory_bytes = 2 * bytes}); }
  void fill(void* /*to*/, uint8_t /*byte*/, int64_t bytes) override { dry_run({.memory_bytes = bytes}); }
  Event record() override { return Event(std::make_shared<Moment>(std::max(now_, device_.host_))); }
  void wait(const Event& event) override {
    if (event.marker() != nullptr) now_ = std::max(now_, static_cast<Moment*>(event.marker())->seconds);
  }

  void advance(double seconds) {
    now_ += seconds;
    device_.finish_ = std::max(device_.finish_, now_);
  }

 private:
  void launch_for(double seconds) {
    now_ = std::max(now_, device_.host_);
    advance(seconds);
    if (device_.speeds_.host_latency == 0) return;
    device_.host_ += device_.speeds_.host_latency;
    device_.queued_.push_back(now_);
    if (device_.queued_.size() < launch_queue) return;
    device_.host_ = std::max(device_.host_, device_.queued_.front());
    device_.queued_.pop_front();
  }

  DryDevice& device_;
  double now_ = 0;
};

DryDevice::DryDevice(DeviceKind imitated, const Speeds& speeds) : kind_(imitated), speeds_(speeds) {
  for (auto& stream : streams_) stream = std::make_unique<Timeline>(*this);
}

Buffer DryDevice::allocate(int64_t bytes, Tier tier) {
  std::byte* address = dry_address(allocated_);
  if (tier == Tier::device || kind_ == DeviceKind::cpu) allocated_ += round_up(bytes, 256);
  return {address, [](std::byte*) {}};
}

}  // namespace trainer
