#pragma once

#include <cstdlib>
#include <string_view>

#include "device/device.h"

namespace trainer::test {

inline bool wants_gpu() {
  const char* name = std::getenv("TRAINER_TEST_DEVICE");
  return name != nullptr && std::string_view(name) == "cuda";
}

/// The GPU if TRAINER_TEST_DEVICE is cuda, else a CPU with these settings.
inline std::unique_ptr<Device> device(int threads = 1, Pacing pacing = Pacing::threads) {
  if (wants_gpu()) return open_device(DeviceKind::cuda, 0, 1);
  return open_cpu(threads, pacing);
}

}  // namespace trainer::test
