#pragma once

#include <optional>
#include <string>
#include <vector>

#include "config/sections.h"

/// The host's GPUs, as NVIDIA's driver and the kernel describe them to either build.
namespace trainer {

/// Whether a rank with this `device` setting opens a GPU.
bool wants_gpu(std::optional<DeviceKind> kind);

/// The PCI addresses of the GPUs that this process may use, in CUDA's order. Empty without a driver. It starts the
/// driver's threads, but opens no GPU.
std::vector<std::string> visible_gpus();

/// The CPUs of the NUMA node that a GPU is attached to. Empty if the kernel does not say.
std::vector<int> cpus_near(const std::string& address);

}  // namespace trainer
