#pragma once

#include <optional>
#include <string>

#include "planner/gpus.h"
#include "planner/links.h"

namespace trainer {

/// The ranks of a job, real or imagined. Where they differ, it holds the least of each.
struct Hardware {
  DeviceKind kind = DeviceKind::cpu;
  bool has_bf16 = true;
  int ranks = 1;
  int ranks_per_host = 1;
  int64_t memory = 0;               ///< for one rank, counting what its process already holds
  int64_t host_memory = INT64_MAX;  ///< for one rank to offload to
  int threads = 1;
  std::string name;
  bool has_fp8 = true;
  Gpu gpu;      ///< unless `kind` is the CPU
  Links links;  ///< those that are known replace the maker's figures
};

/// What the job runs on. It times the links of GPUs and those between hosts, and a GPU that is not listed. CPU ranks on
/// one host are not timed, so that the same config always gets the same layout there. Collective.
Hardware detect_hardware(Device& device, const Ranks& ranks);

/// The flags of `trainer plan`. A figure of 0 is not given; any other replaces the device's own.
struct HardwareRequest {
  std::string device;  ///< "cpu", a GPU's name, or empty for this machine's
  int ranks = 1;
  int ranks_per_host = 0;
  int64_t memory = 0;
  double tflops = 0;
  double memory_bandwidth = 0;
  double capability = 0;
  int64_t host_memory = 0;  ///< of a whole host
  Links links;
};

/// `kind` is the config's, and says which of this machine's devices is meant.
Hardware imagine_hardware(const HardwareRequest& request, std::optional<DeviceKind> kind = {});

/// The maker's FLOP/s for one rank's GPU. Absent for a CPU, and for a GPU that is not listed.
std::optional<double> peak_flops(const Hardware& hardware, DType type);

}  // namespace trainer
