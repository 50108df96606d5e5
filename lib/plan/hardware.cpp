#include "plan/hardware.h"

#include <algorithm>

#include "base/error.h"
#include "base/machine.h"
#include "config/spelling.h"

namespace trainer {
namespace {

/// The maker's figures: dense 16-bit and fp32 TFLOP/s, and GB/s of memory and, one way, to a peer and to the host.
struct Gpu {
  std::string_view name;
  std::string_view in_driver_name;
  int64_t mebibytes;
  double half_flops, full_flops, memory, link, host;
};

constexpr std::array gpus{
    Gpu{"a100-80gb", "80gb", 81'920, 312, 19.5, 2039, 300, 32},
    Gpu{"a100-40gb", "a100", 40'960, 312, 19.5, 1555, 300, 32},
    Gpu{"h100-80gb", "h100", 81'559, 989, 67, 3350, 450, 64},
    Gpu{"h200", "h200", 143'771, 989, 67, 4800, 450, 64},
    Gpu{"l40s", "l40s", 46'068, 362, 91.6, 864, 32, 32},
    Gpu{"rtx-4090", "4090", 24'564, 165, 82.6, 1008, 16, 32},
};

constexpr double disk_speed = 2.5e9;    // one NVMe drive, shared by a host's ranks
constexpr double network_speed = 50e9;  // 400 Gbit/s a host

const Gpu* find_gpu(const Hardware& hardware) {
  const std::string name = lower_case(hardware.name);
  const auto newest_first = std::find_if(gpus.rbegin(), gpus.rend(), [&](const Gpu& gpu) {
    return name.find(gpu.in_driver_name) != std::string::npos &&
           (gpu.name != "a100-40gb" || name.find("80gb") == std::string::npos);
  });
  return hardware.kind == DeviceKind::cpu || newest_first == gpus.rend() ? nullptr : &*newest_first;
}

}  // namespace

std::optional<double> peak_flops(const Hardware& hardware, DType type) {
  const Gpu* gpu = find_gpu(hardware);
  // The table's H100 and H200 are the SXM boards.
  const bool is_slower_board = hardware.name.find("H100 PCIe") != std::string::npos || hardware.name.ends_with("NVL");
  if (gpu == nullptr || is_slower_board) return {};
  return 1e12 * (type == DType::fp32 ? gpu->full_flops : gpu->half_flops);
}

Hardware named_hardware(const std::string& name, int ranks) {
  const std::string wanted = lower_case(name);
  if (wanted == "cpu") {
    return {.ranks = ranks,
            .ranks_per_host = ranks,
            .memory = machine::available_memory() / ranks,
            .threads = std::max(1, machine::usable_cores() / ranks),
            .name = wanted};
  }
  std::vector<std::string> names{"cpu"};
  for (const Gpu& gpu : gpus) {
    names.emplace_back(gpu.name);
    if (gpu.name != wanted && (wanted != "h100" || gpu.name != "h100-80gb")) continue;
    return {.kind = DeviceKind::cuda,
            .ranks = ranks,
            .ranks_per_host = std::min(ranks, 8),
            .memory = gpu.mebibytes << 20,
            .name = std::string(gpu.name),
            .has_fp8 = !gpu.name.starts_with("a100")};
  }
  throw InputError("there is no device \"{}\"; use {}", name, list_of(names));
}

Speeds speeds_of(const Hardware& hardware, DType type, bool offloads_to_disk) {
  const double disk = disk_speed / hardware.ranks_per_host;
  const double network = network_speed / hardware.ranks_per_host;
  if (hardware.kind == DeviceKind::cpu) {
    const double products = 210e9 * hardware.threads;
    const double memory = std::min(20e9 * hardware.threads, 100e9 / hardware.ranks_per_host);
    return {products, 0.75 * products, 16, memory, 3e9, std::min(network, 1e9), offloads_to_disk ? disk : memory, 2e-6};
  }
  const Gpu* known = find_gpu(hardware);
  const Gpu& gpu = known != nullptr ? *known : gpus.front();
  const double products = 0.8e12 * (type == DType::fp32 ? gpu.full_flops : gpu.half_flops);
  return {products,
          0.45 * products,
          128,
          0.8e9 * gpu.memory,
          0.7e9 * gpu.link,
          network,
          offloads_to_disk ? disk : 0.7e9 * gpu.host,
          3e-6,
          1.75};  // twice by the makers, but sums in full precision cost some of that
}

}  // namespace trainer
