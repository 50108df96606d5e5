#include "device/device.h"

#include <omp.h>

#include <bit>

#include "base/error.h"
#include "base/machine.h"
#include "device/cuda/cuda_device.h"
#include "device/gpus.h"

namespace trainer {
namespace {

std::unique_ptr<Device> open_gpu([[maybe_unused]] int local_rank) {
#ifdef TRAINER_CUDA
  return open_cuda(local_rank);
#else
  throw SettingError("device",
                     "needs a GPU, but this is the CPU build; run scripts/setup.sh --cuda or set device: cpu");
#endif
}

}  // namespace

Stream& Device::stream(Lane lane) {
  const auto index = static_cast<size_t>(lane);
  return fronts_[index].empty() ? *streams_[index] : *fronts_[index].back();
}

void Device::interpose(Lane lane, std::unique_ptr<Stream> front) {
  fronts_[static_cast<size_t>(lane)].push_back(std::move(front));
}

void Device::drain() noexcept {
  for (const auto& stream : streams_) {
    try {
      stream->synchronize();
    } catch (const std::exception&) {
      continue;  // Whoever waited for the failed work has reported it.
    }
  }
}

std::unique_ptr<Device> open_device(std::optional<DeviceKind> kind, int local_rank, int ranks_sharing_cores) {
  if (wants_gpu(kind)) return open_gpu(local_rank);
  return open_cpu(std::clamp(machine::usable_cores() / ranks_sharing_cores, 1, omp_get_max_threads()));
}

std::byte* dry_address(int64_t offset) { return std::bit_cast<std::byte*>((int64_t{1} << 56) + offset); }

}  // namespace trainer
