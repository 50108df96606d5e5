#pragma once

#include <optional>
#include <string>

#include "device/dry_device.h"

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
};

/// `ranks` ranks on "cpu", which is this machine's, or on GPUs such as "a100-40gb", up to eight a host.
Hardware named_hardware(const std::string& name, int ranks);

/// The maker's FLOP/s for one rank's GPU. Absent for a CPU, and for a GPU that we don't know.
std::optional<double> peak_flops(const Hardware& hardware, DType type);

/// Typical sustained figures, for the estimate of speed. A GPU that we don't know counts as an A100.
Speeds speeds_of(const Hardware& hardware, DType type, bool offloads_to_disk);

}  // namespace trainer
