#include "planner/hardware.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "base/machine.h"
#include "config/spelling.h"
#include "kernels/kernels.h"
#include "planner/speeds.h"

namespace trainer {
namespace {

/// A GPU counts the memory of all processes together. Up to this much is taken to be our own context.
constexpr int64_t context_bytes = int64_t{1} << 30;

/// The maker's figures that would give the rates of a large GEMM and of a copy, as timed now.
Gpu timed_gpu(Device& device, const Ranks& ranks) {
  constexpr int64_t edge = 4096;
  constexpr int64_t copied = int64_t{256} << 20;  // more than a cache holds
  Buffer memory;
  ranks.together([&] { memory = device.allocate(2 * copied, Tier::device); });
  Stream& stream = device.compute();
  stream.fill(memory.get(), 0x1C, 2 * copied);  // a small number in either 16-bit type
  const DType type = device.has_bf16() ? DType::bf16 : DType::fp16;
  const auto matrix = [&](int64_t index) { return Tensor::dense(memory.get() + index * copied / 2, type, edge, edge); };
  const Kernels kernels(device);
  const double gemm =
      best_seconds(stream, ranks, [&] { kernels.multiply({matrix(0), {matrix(1)}, transposed(matrix(2))}); });
  const double copy = best_seconds(stream, ranks, [&] { stream.copy(memory.get(), memory.get() + copied, copied); });
  return unlisted_gpu(0, 0, 2.0 * edge * edge * edge / gemm / sustained::gemm, 2.0 * copied / copy / sustained::memory);
}

void put_gpu(Hardware& hardware, const Gpu& gpu) {
  hardware.kind = DeviceKind::cuda;
  hardware.gpu = gpu;
  hardware.memory = gpu.memory;
  hardware.has_bf16 = gpu.has_bf16();
  hardware.has_fp8 = gpu.has_fp8();
}

bool describes_gpu(const HardwareRequest& request) {
  return request.tflops > 0 || request.memory_bandwidth > 0 || request.capability > 0;
}

Gpu requested_gpu(const HardwareRequest& request, std::optional<Gpu> gpu) {
  if (!gpu && (request.memory == 0 || request.tflops == 0 || request.memory_bandwidth == 0)) {
    throw InputError(
        "there is no device \"{}\"; use cpu, {}; or describe it with --memory, --tflops and --memory-bandwidth",
        request.device, list_of(gpu_names()));
  }
  if (!gpu) gpu = unlisted_gpu(request.memory, Gpu{}.capability, 1e12 * request.tflops, request.memory_bandwidth);
  if (request.tflops > 0) gpu->half_flops = 1e12 * request.tflops;
  if (request.memory_bandwidth > 0) gpu->memory_bandwidth = request.memory_bandwidth;
  if (request.capability > 0) gpu->capability = static_cast<int>(std::lround(10 * request.capability));
  return *gpu;
}

}  // namespace

Hardware detect_hardware(Device& device, const Ranks& ranks) {
  const int on_host = ranks.on_this_host().size();
  const bool on_gpu = device.kind() == DeviceKind::cuda;
  const auto least = [&](int64_t mine) { return -ranks.largest({-mine}).front(); };
  const auto all = [&](bool mine) { return least(mine ? 1 : 0) == 1; };
  if (all(on_gpu) == all(!on_gpu))
    throw SettingError("device", "is auto, and only some ranks have a GPU; set cpu or cuda");

  const int64_t host_memory = machine::available_memory() / on_host;
  const int64_t memory = on_gpu ? std::min(device.peak_memory(), context_bytes) + device.available_memory()
                                : device.peak_memory() + host_memory;
  // Where hosts differ, groups of this many ranks still lie within one.
  int per_host = 0;
  for (const std::string& count : ranks.gather(std::to_string(on_host)))
    per_host = std::gcd(per_host, std::stoi(count));
  Hardware hardware{.kind = device.kind(),
                    .has_bf16 = all(device.has_bf16()),
                    .ranks = ranks.size(),
                    .ranks_per_host = per_host,
                    .memory = least(memory),
                    .host_memory = least(host_memory),
                    .threads = static_cast<int>(ranks.largest({device.threads()}).front()),
                    .name = ranks.broadcast(device.name()),
                    .has_fp8 = all(device.has_fp8())};
  if (on_gpu) {
    const std::optional<Gpu> listed = find_gpu(hardware.name);
    hardware.gpu = listed ? *listed : timed_gpu(device, ranks);
    hardware.gpu.memory = hardware.memory;
    if (!listed || hardware.gpu.has_fp8() != hardware.has_fp8 || hardware.gpu.has_bf16() != hardware.has_bf16)
      hardware.gpu.capability = hardware.has_fp8 ? 89 : hardware.has_bf16 ? 80 : 70;
  }
  if (on_gpu || per_host < ranks.size()) hardware.links = benchmark_links(device, ranks);
  return hardware;
}

Hardware imagine_hardware(const HardwareRequest& request, std::optional<DeviceKind> kind) {
  Hardware hardware{.name = lower_case(request.device)};
  std::optional<Gpu> gpu = find_gpu(request.device);
  if (gpu) hardware.name = gpu->name;
  if (request.device.empty()) {
    const auto device = open_device(kind, 0, 1);
    hardware.name = "cpu";
    if (device->kind() == DeviceKind::cuda) {
      hardware = detect_hardware(*device, {});
      gpu = hardware.gpu;
    }
  }
  const bool on_cpu = hardware.name == "cpu";
  if (on_cpu && describes_gpu(request))
    throw InputError("--tflops, --memory-bandwidth and --capability describe a GPU; give it a name with --device");
  if (request.ranks_per_host > 0 && request.ranks % request.ranks_per_host != 0)
    throw InputError("--ranks-per-host is {}, which does not divide --ranks {}", request.ranks_per_host, request.ranks);

  hardware.ranks = request.ranks;
  hardware.ranks_per_host =
      request.ranks_per_host > 0 ? request.ranks_per_host : std::min(request.ranks, on_cpu ? INT32_MAX : 8);
  if (on_cpu) {
    hardware.memory =
        (request.host_memory > 0 ? request.host_memory : machine::available_memory()) / hardware.ranks_per_host;
    hardware.threads = std::max(1, machine::usable_cores() / hardware.ranks_per_host);
  } else {
    put_gpu(hardware, requested_gpu(request, gpu));
  }
  if (request.memory > 0) hardware.memory = request.memory;
  if (request.host_memory > 0) hardware.host_memory = request.host_memory;
  if (hardware.host_memory != INT64_MAX) hardware.host_memory /= hardware.ranks_per_host;
  for (const auto rate : {&Links::within_host, &Links::between_hosts, &Links::to_host}) {
    if (request.links.*rate > 0) hardware.links.*rate = request.links.*rate;
  }
  return hardware;
}

std::optional<double> peak_flops(const Hardware& hardware, DType type) {
  if (hardware.gpu.name.empty()) return {};
  return type == DType::fp32 ? hardware.gpu.full_flops : hardware.gpu.half_flops;
}

}  // namespace trainer
