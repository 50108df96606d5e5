#include "device/device.h"

#include <omp.h>

#include <bit>
#include <cstdlib>

#include "base/error.h"
#include "base/files.h"
#include "base/machine.h"
#include "device/cuda/cuda_device.h"

namespace trainer {
namespace {

class DryStream : public Stream {
 public:
  void submit(std::function<void()> /*work*/) override {}
  void copy(void* /*to*/, const void* /*from*/, int64_t /*bytes*/) override {}
  void fill(void* /*to*/, uint8_t /*byte*/, int64_t /*bytes*/) override {}
  Event record() override { return {}; }
  void wait(const Event& /*event*/) override {}
};

bool gpu_is_present() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible != nullptr && (*visible == '\0' || *visible == '-')) return false;
  std::error_code ignored;
  return fs::exists("/dev/nvidiactl", ignored) || fs::exists("/dev/dxg", ignored);
}

std::unique_ptr<Device> open_gpu([[maybe_unused]] int local_rank) {
#ifdef TRAINER_CUDA
  return open_cuda(local_rank);
#else
  throw SettingError("device",
                     "needs a GPU, but this is the CPU build; run scripts/setup.sh --cuda or set device: cpu");
#endif
}

}  // namespace

void Device::drain() noexcept {
  for (Stream* stream : {compute_.get(), transfer_.get(), save_.get()}) {
    try {
      stream->synchronize();
    } catch (const std::exception&) {
      continue;  // Whoever waited for the failed work has reported it.
    }
  }
}

std::unique_ptr<Device> open_device(std::optional<DeviceKind> kind, int local_rank, int ranks_sharing_cores) {
  if (kind ? *kind == DeviceKind::cuda : gpu_is_present()) return open_gpu(local_rank);
  return open_cpu(std::clamp(machine::usable_cores() / ranks_sharing_cores, 1, omp_get_max_threads()));
}

DryDevice::DryDevice(DeviceKind imitated) : kind_(imitated) {
  for (auto* stream : {&compute_, &transfer_, &save_}) *stream = std::make_unique<DryStream>();
}

Buffer DryDevice::allocate(int64_t bytes, Tier tier) {
  std::byte* address = dry_address(allocated_);
  if (tier == Tier::device || kind_ == DeviceKind::cpu) allocated_ += round_up(bytes, 256);
  return {address, [](std::byte*) {}};
}

std::byte* dry_address(int64_t offset) { return std::bit_cast<std::byte*>((int64_t{1} << 56) + offset); }

}  // namespace trainer
