#include "engine/fast_paths.h"

#include <cmath>

#include "base/error.h"
#include "base/log.h"
#include "model/mixers/context.h"
#include "self_test/kernel_checks.h"

namespace trainer {
namespace {

/// The first rank's that has one.
std::string any_fault(const std::string& mine, const Ranks& ranks) {
  const std::string named = mine.empty() || ranks.size() == 1 ? mine : format_text("{}: {}", Job::this_rank(), mine);
  for (const std::string& fault : ranks.gather(named)) {
    if (!fault.empty()) return fault;
  }
  return "";
}

struct TestedAttention {
  Backend backend;
  bool any_passed = false;
  std::vector<std::pair<log::Level, std::string>> remarks;
};

TestedAttention test_attention(Device& device, const Backend& backend, const AttentionShape& shape,
                               const Ranks& ranks) {
  TestedAttention tested{backend};
  for (AttentionBackend& kernel : tested.backend.attention) {
    if (kernel.state != AttentionBackend::State::untested) continue;
    const AttentionVerdict mine = try_attention(device, backend, kernel, shape);
    const std::string fault = any_fault(mine.fault, ranks);
    const std::string refusal = any_fault(mine.refusal, ranks);
    if (!fault.empty()) {
      tested.remarks.emplace_back(log::Level::warning, format_text("{} failed its self-test: {}", kernel.name, fault));
    } else if (!refusal.empty()) {
      tested.remarks.emplace_back(log::Level::info, format_text("not {}, since {}", kernel.name, refusal));
    } else {
      kernel.state = AttentionBackend::State::on;
      tested.any_passed = true;
    }
  }
  return tested;
}

}  // namespace

AttentionShape attention_shape(const Recipe& recipe, const Layout& layout) {
  const Architecture& model = recipe.architecture;
  const HeadGroup largest = head_groups(model.heads / layout.mesh.tensor, model.kv_heads_of_one(layout.mesh.tensor),
                                        context_share(recipe, layout, 0))
                                .front();
  return {recipe.type,
          layout.micro_batch_size,
          recipe.sequence_length,
          largest.heads.size(),
          largest.kv_heads,
          model.head_size,
          std::ranges::max(model.blocks, {}, &Block::window).window,
          recipe.privacy.has_value(),
          model.score_cap > 0};
}

AttentionKernel choose_attention(std::optional<AttentionKernel> wanted, Device& device, const Backend& backend,
                                 const AttentionShape& shape, const Ranks& ranks) {
  if (wanted == AttentionKernel::flash) return *wanted;
  const TestedAttention tested = test_attention(device, backend, shape, ranks);
  for (const auto& [level, remark] : tested.remarks) log::write(level, format_text("Attention: {}.", remark));
  std::vector<int64_t> nanoseconds;
  const auto time = [&] {
    for (const Backend* each : {&tested.backend, &backend}) {
      const auto [whole, packed] = time_attention(device, *each, shape);
      nanoseconds.insert(nanoseconds.end(), {std::llround(1e9 * whole), std::llround(1e9 * packed)});
    }
  };
  // The whole shape has graphs of its own, which may fail where the self-test's did not.
  const std::string fault = tested.any_passed ? any_fault(fault_of(time), ranks) : "none of its kernels can be used";
  if (!fault.empty()) {
    log::write(wanted ? log::Level::warning : log::Level::info, format_text("Attention: flash, not cuDNN: {}.", fault));
    return AttentionKernel::flash;
  }
  nanoseconds = ranks.largest(nanoseconds);
  const auto ms = [&](size_t index) { return static_cast<double>(nanoseconds[index]) / 1e6; };
  // A near tie goes to flash, so that chance does not decide.
  const bool takes_cudnn = wanted || ms(0) + ms(1) < 0.97 * (ms(2) + ms(3));
  log::info(
      "Attention: {}. On whole sequences and on packed documents, cuDNN takes {:.2f} and {:.2f} ms, and flash "
      "{:.2f} and {:.2f} ms.",
      takes_cudnn ? "cuDNN" : "flash", ms(0), ms(1), ms(2), ms(3));
  return takes_cudnn ? AttentionKernel::cudnn : AttentionKernel::flash;
}

Backend with_tested_attention(Device& device, const Backend& backend, const AttentionShape& shape, const Ranks& ranks) {
  return test_attention(device, backend, shape, ranks).backend;
}

void resolve_attention(CudaConfig& cuda, Device& device, const Recipe& recipe, const Layout& layout,
                       const Ranks& ranks) {
  if (device.kind() != DeviceKind::cuda) return;
  const Backend backend = backend_of(device.kind());
  const AttentionShape shape = attention_shape(recipe, layout);
  ranks.together([&] { device.reserve_temporaries(2 * temporary_bytes(backend, shape)); });
  if (!cuda.attention && (!recipe.tuning.trains || recipe.type == DType::fp32 || shape.is_capped))
    cuda.attention = AttentionKernel::flash;
  cuda.attention = choose_attention(cuda.attention, device, backend, shape, ranks);
}

void self_test_fp8(const Recipe& recipe, Device& device, const Backend& backend, const Ranks& ranks) {
  if (!recipe.fp8) return;
  // It is the plain paths that must work, since the others can be turned off.
  Backend plain = backend;
  if (plain.untyped_fused != nullptr) plain.fused = plain.untyped_fused;
  if (const std::string fault = any_fault(fp8_fault(device, plain), ranks); !fault.empty()) {
    throw SettingError("train.precision",
                       "is fp8, which failed its self-test on this hardware ({}); set bf16, or run "
                       "`trainer doctor` to look for the cause",
                       fault);
  }
}

Backend with_tested_paths(Device& device, Backend backend, const Recipe& recipe, const Ranks& ranks) {
  for (const OptionalPath& path :
       optional_paths(recipe.type, recipe.privacy.has_value(), recipe.fp8, recipe.architecture.mixture.experts > 0)) {
    const std::string fault = any_fault(path.fault(device, backend), ranks);
    if (fault.empty()) continue;
    log::warning("{} are off, since they failed their self-test: {}.", path.name, fault);
    path.turn_off(backend);
  }
  return backend;
}

Backend open_fast_paths(const CudaConfig& cuda, Device& device, const Recipe& recipe, const Layout& layout,
                        const Ranks& ranks) {
  Backend backend = backend_of(device.kind());
  if (device.kind() != DeviceKind::cuda) return backend;
  const AttentionShape shape = attention_shape(recipe, layout);
  backend = with_tested_paths(device, backend, recipe, ranks);
  if (cuda.attention == AttentionKernel::cudnn) backend = with_tested_attention(device, backend, shape, ranks);
  if (!cuda.graphs) return backend;
  if (const std::string fault = any_fault(try_replay(device, backend, shape), ranks); !fault.empty()) {
    log::warning("CUDA graphs are off, since they failed their self-test: {}.", fault);
    return backend;
  }
  const auto report = [](const std::string& reason) { log::warning("No more CUDA graphs are made: {}.", reason); };
  device.interpose(Lane::compute, std::make_unique<Replayer>(device.compute(), report));
  return backend;
}

Replayer* decoding_replayer(Device& device, const Backend& backend, const AttentionShape& shape) {
  auto* replayer = dynamic_cast<Replayer*>(&device.compute());
  if (replayer == nullptr || device.kind() == DeviceKind::cpu) return replayer;
  const std::string fault = shape.is_capped ? "attention with a soft cap launches other work for each length"
                                            : try_decoding(device, backend, shape);
  if (fault.empty()) return replayer;
  log::info("Decoding steps are not replayed as one CUDA graph: {}.", fault);
  return nullptr;
}

}  // namespace trainer
