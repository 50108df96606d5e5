#include "train/fast_paths.h"

#include <cmath>

#include "base/log.h"
#include "device/replayer.h"
#include "kernels/self_check.h"

namespace trainer {
namespace {

/// The first rank's that has one.
std::string any_fault(const std::string& mine, const Ranks& ranks) {
  const std::string named = mine.empty() || ranks.size() == 1 ? mine : std::format("{}: {}", Job::this_rank(), mine);
  for (const std::string& fault : ranks.gather(named)) {
    if (!fault.empty()) return fault;
  }
  return "";
}

}  // namespace

AttentionShape attention_shape(const Recipe& recipe, const Layout& layout) {
  const Architecture& model = recipe.architecture;
  return {recipe.type,
          layout.micro_batch_size,
          recipe.sequence_length,
          model.heads / layout.mesh.tensor,
          model.kv_heads / layout.mesh.tensor,
          model.head_size};
}

AttentionKernel choose_attention(std::optional<AttentionKernel> wanted, Device& device, const Backend& backend,
                                 const AttentionShape& shape, const Ranks& ranks) {
  if (wanted == AttentionKernel::flash) return *wanted;
  Backend with_cudnn = backend;
  with_cudnn.even.length = shape.length;
  std::string fault = try_even_attention(device, backend, shape);
  std::vector<int64_t> nanoseconds(2);
  // The whole shape has a plan of its own, which cuDNN may fail to make.
  if (fault.empty()) {
    fault = fault_of([&] {
      nanoseconds = {std::llround(1e9 * time_attention(device, with_cudnn, shape)),
                     std::llround(1e9 * time_attention(device, backend, shape))};
    });
  }
  if (fault = any_fault(fault, ranks); !fault.empty()) {
    log::write(wanted ? log::Level::warning : log::Level::info, std::format("Attention: not cuDNN, since {}.", fault));
    return AttentionKernel::flash;
  }
  nanoseconds = ranks.largest(nanoseconds);
  const double cudnn = static_cast<double>(nanoseconds[0]) / 1e6;
  const double flash = static_cast<double>(nanoseconds[1]) / 1e6;
  // A near tie goes to flash, so that chance does not decide.
  const bool takes_cudnn = wanted || cudnn < 0.97 * flash;
  log::info("Attention: {}; cuDNN takes {:.2f} ms and flash {:.2f} ms.", takes_cudnn ? "cuDNN" : "flash", cudnn, flash);
  return takes_cudnn ? AttentionKernel::cudnn : AttentionKernel::flash;
}

void settle_attention(CudaConfig& cuda, Device& device, const Recipe& recipe, const Layout& layout,
                      const Ranks& ranks) {
  if (device.kind() != DeviceKind::cuda) return;
  const Backend backend = backend_of(device.kind());
  const AttentionShape shape = attention_shape(recipe, layout);
  ranks.together([&] { device.reserve_temporaries(2 * temporary_bytes(backend, shape)); });
  if (!cuda.attention && (!recipe.tuning.trains || recipe.type == DType::fp32)) cuda.attention = AttentionKernel::flash;
  cuda.attention = choose_attention(cuda.attention, device, backend, shape, ranks);
}

void settle_fp8(Recipe& recipe, Device& device, const Backend& backend, const Ranks& ranks) {
  if (!recipe.fp8) return;
  const std::string fault = any_fault(fp8_fault(device, backend), ranks);
  recipe.fp8 = fault.empty();
  if (!recipe.fp8) log::warning("fp8 is set aside, and this run multiplies in bf16, since {}.", fault);
}

Backend open_fast_paths(const CudaConfig& cuda, Device& device, const AttentionShape& shape, const Ranks& ranks) {
  Backend backend = backend_of(device.kind());
  if (device.kind() != DeviceKind::cuda) return backend;
  if (cuda.attention == AttentionKernel::cudnn) backend.even.length = shape.length;
  if (!cuda.graphs) return backend;
  if (const std::string fault = any_fault(try_replay(device, backend, shape), ranks); !fault.empty()) {
    log::warning("CUDA graphs are off, since they failed their trial: {}.", fault);
    return backend;
  }
  const auto report = [](const std::string& reason) { log::warning("No more CUDA graphs are made: {}.", reason); };
  device.interpose(Lane::compute, std::make_unique<Replayer>(device.compute(), report));
  return backend;
}

}  // namespace trainer
