#include "planner/speeds.h"

#include <algorithm>

namespace trainer {
namespace {

constexpr double disk_speed = 2.5e9;    // one NVMe drive, shared by a host's ranks
constexpr double network_speed = 50e9;  // 400 Gbit/s a host

double known_or(double rate, double assumed) { return rate > 0 ? rate : assumed; }

/// Forward and backward, from timings on an H100. Flash is called through LibTorch, whose copies are among its passes.
using AttentionKernelSpeed = std::array<AttentionSpeed, 2>;
constexpr AttentionKernelSpeed cudnn{{{0.86, 4}, {0.76, 18, 1.2}}};
constexpr AttentionKernelSpeed flash{{{0.48, 8}, {0.42, 28, 1.1}}};

/// Of the kernel that the GPU is expected to run.
AttentionKernelSpeed attention_speed(const Gpu& gpu, DType type) {
  const bool has_warpgroups = gpu.capability >= 90 && gpu.capability < 120;
  if (has_warpgroups && type != DType::fp32) return cudnn;
  // Flash uses Ampere's instructions, which reach all of other GPUs' peak and only two thirds of an H100's. The
  // memory-efficient kernel, for fp32 and older GPUs, is taken to be that much slower again.
  AttentionKernelSpeed speed = flash;
  for (AttentionSpeed& direction : speed) direction.share *= type != DType::fp32 && gpu.has_bf16() ? 1.5 : 1;
  return speed;
}

/// How many groups of a host use its network at once. NCCL's rings enter and leave a host once, so one group that has
/// all of the host's ranks gets the whole rate.
int groups_sharing_network(const Axes& mesh, int ranks_per_host) {
  if (mesh.tensor * mesh.shard > ranks_per_host) return mesh.tensor;
  return mesh.stage_ranks() > ranks_per_host ? mesh.tensor * mesh.shard : ranks_per_host;
}

Speeds cpu_speeds(const Hardware& hardware) {
  const double gemms = 210e9 * hardware.threads;
  const double memory = std::min(20e9 * hardware.threads, 100e9 / hardware.ranks_per_host);
  return {.gemms = gemms,
          .attention = 0.75 * gemms,
          .half_speed_edge = 16,
          .memory = memory,
          .link = known_or(hardware.links.within_host, 3e9),
          .network = known_or(hardware.links.between_hosts, std::min(network_speed / hardware.ranks_per_host, 1e9)),
          .offload_buffer = memory,
          .latency = 2e-6};
}

Speeds gpu_speeds(const Hardware& hardware, DType type, const Axes& mesh) {
  const Gpu& gpu = hardware.gpu;
  const Links& links = hardware.links;
  const double peak = type == DType::fp32 ? gpu.full_flops : gpu.half_flops;
  const double link = known_or(links.within_host, sustained::peer_link * gpu.peer_link);
  const double network = known_or(links.between_hosts, std::min(network_speed, link));
  return {.gemms = sustained::gemm * peak,
          .attention = peak,
          .memory = sustained::memory * gpu.memory_bandwidth,
          .link = link,
          .network = network / groups_sharing_network(mesh, hardware.ranks_per_host),
          .offload_buffer = known_or(links.to_host, sustained::host_link * gpu.host_link),
          .latency = 3e-6,
          .fp8_gain = 1.9,
          .gemm_latency = 5e-6,
          .accumulation_passes = 0.5,
          .host_latency = 14e-6,
          .half_speed_head = 32,
          .attention_directions = attention_speed(gpu, type)};
}

}  // namespace

Speeds speeds_of(const Hardware& hardware, DType type, const Layout& layout) {
  Speeds speeds = hardware.kind == DeviceKind::cpu ? cpu_speeds(hardware) : gpu_speeds(hardware, type, layout.mesh);
  if (layout.placement.offload_folder) speeds.offload_buffer = disk_speed / hardware.ranks_per_host;
  return speeds;
}

}  // namespace trainer
