#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace trainer {

/// A GPU as its maker describes it. Rates are FLOPs or bytes a second.
struct Gpu {
  std::string name;  ///< as listed; else empty
  int64_t memory = 0;
  int capability = 80;    ///< 89 for compute capability 8.9
  double half_flops = 0;  ///< dense, in 16 bits with fp32 sums
  double full_flops = 0;  ///< in fp32, without tensor cores
  double memory_bandwidth = 0;
  double peer_link = 0;  ///< one way, as is
  double host_link = 0;

  bool has_bf16() const { return capability >= 80; }
  bool has_fp8() const { return capability >= 89; }
};

/// The names that `trainer plan --device` lists.
std::vector<std::string> gpu_names();

/// By one of those names, by a short form such as "h100", or by the driver's name, in any letter case.
std::optional<Gpu> find_gpu(const std::string& name);

/// Any other GPU. It is taken to have PCIe 4 and no NVLink, until its links are benchmarked.
Gpu unlisted_gpu(int64_t memory, int capability, double half_flops, double memory_bandwidth);

}  // namespace trainer
