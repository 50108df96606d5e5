#include "device/dry_device.h"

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

}  // namespace

class DryDevice::Timeline : public Stream {
 public:
  explicit Timeline(DryDevice& device) : device_(device) {}

  bool rehearse(const Effort& effort) override {
    const Speeds& speeds = device_.speeds_;
    const auto over = [](int64_t amount, double speed) { return static_cast<double>(amount) / speed; };
    const double slowdown =
        1 + speeds.half_speed_edge / static_cast<double>(std::max<int64_t>(effort.shortest_edge, 1));
    const double products = speeds.products * (effort.in_fp8 ? speeds.fp8_gain : 1);
    const double seconds = speeds.latency + effort.product_flops * slowdown / products +
                           effort.attention_flops / speeds.attention + over(effort.memory_bytes, speeds.memory) +
                           over(effort.link_bytes, speeds.link) + over(effort.network_bytes, speeds.network) +
                           over(effort.shelf_bytes, speeds.shelf);
    advance(seconds);
    // On the CPU, the cores that compute also do all copying.
    if (auto& compute = static_cast<Timeline&>(device_.compute());
        device_.kind_ == DeviceKind::cpu && &compute != this) {
      compute.advance(over(effort.link_bytes, speeds.link) +
                      over(effort.memory_bytes + 2 * effort.shelf_bytes, speeds.memory));
    }
    Effort& total = device_.effort_;
    total.link_bytes += effort.link_bytes;
    total.network_bytes += effort.network_bytes;
    total.shelf_bytes += effort.shelf_bytes;
    total.memory_bytes += effort.memory_bytes;
    total.product_flops += effort.product_flops;
    total.attention_flops += effort.attention_flops;
    total.temporary_bytes = std::max(total.temporary_bytes, effort.temporary_bytes);
    return true;
  }

  void submit(std::function<void()> /*work*/) override {}
  void call(std::function<void()> /*work*/) override {}
  void copy(void* /*to*/, const void* /*from*/, int64_t bytes) override { rehearse({.memory_bytes = 2 * bytes}); }
  void fill(void* /*to*/, uint8_t /*byte*/, int64_t bytes) override { rehearse({.memory_bytes = bytes}); }
  Event record() override { return Event(std::make_shared<Moment>(now_)); }
  void wait(const Event& event) override {
    if (event.marker() != nullptr) now_ = std::max(now_, static_cast<Moment*>(event.marker())->seconds);
  }

  void advance(double seconds) {
    now_ += seconds;
    device_.finish_ = std::max(device_.finish_, now_);
  }

 private:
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
