#include "checkpoint/expert_adapters.h"

#include <algorithm>
#include <set>

namespace trainer {
namespace {

constexpr std::string_view experts_module = ".mlp.experts.";
constexpr std::string_view inner_wrapper = "base_layer.";

bool is_a(const std::string& tensor) { return tensor.ends_with("lora_A.weight"); }

std::string factor_name(bool a) { return a ? "lora_A.weight" : "lora_B.weight"; }

bool is_targeted(const std::string& module, const std::vector<std::string>& targets) {
  return std::ranges::any_of(targets,
                             [&](const std::string& target) { return ("." + module).ends_with("." + target); });
}

/// One of our factors, [experts, rank, inputs] or [experts, outputs, rank], and its place in PEFT's file.
struct Factor {
  Factor(const ParamSpec& spec, const AdapterConfig& config)
      : ours_is_a(is_a(spec.tensor)),
        stored_is_a(ours_is_a != config.swaps_expert_factors),
        experts(spec.experts),
        rank(spec.stored_shape[ours_is_a ? 1 : 2]),
        width(spec.stored_shape[ours_is_a ? 2 : 1]) {}

  std::vector<int64_t> stored_shape() const {
    return stored_is_a ? std::vector{experts * rank, width} : std::vector{width, rank * experts};
  }
  /// Where our element lies in the stored tensor.
  int64_t stored(int64_t element) const {
    const int64_t expert = element / (rank * width);
    const int64_t k = ours_is_a ? element / width % rank : element % rank;
    const int64_t i = ours_is_a ? element % width : element / rank % width;
    return stored_is_a ? (expert * rank + k) * width + i : (i * rank + k) * experts + expert;
  }

  bool ours_is_a, stored_is_a;
  int64_t experts, rank, width;
};

/// The shortest name that PEFT tells apart where all blocks are adapted alike, and otherwise the whole one.
std::vector<std::string> exact_targets(std::span<const ParamSpec> parameters) {
  std::set<std::string> adapted, plain, targets;
  for (const ParamSpec& spec : parameters) {
    if (spec.adapter && spec.tokens.empty()) adapted.insert(spec.tensor.substr(0, spec.tensor.find(".lora_")));
    if (!spec.adapter) plain.insert(spec.experts > 0 ? spec.tensor : spec.tensor.substr(0, spec.tensor.rfind('.')));
  }
  for (const std::string& module : adapted) {
    const size_t last = module.rfind('.');
    const std::string end =
        module.substr((module.find(".mlp.") != std::string::npos ? module.rfind('.', last - 1) : last) + 1);
    const auto is_left_out = [&](const std::string& other) {
      return is_targeted(other, {end}) && !adapted.contains(other);
    };
    targets.insert(std::ranges::any_of(plain, is_left_out) ? module : end);
  }
  return {targets.begin(), targets.end()};
}

}  // namespace

// PEFT wraps the module once for each targeted tensor, that of the gate first.
std::string expert_factor_name(const std::string& stored, const AdapterConfig& config) {
  const size_t at = stored.find(experts_module);
  if (at == std::string::npos) return "";
  const std::string module = stored.substr(0, at + experts_module.size());
  const bool is_inner = stored.substr(module.size()).starts_with(inner_wrapper);
  const std::string factor = stored.substr(module.size() + (is_inner ? inner_wrapper.size() : 0));
  if (factor != factor_name(is_a(factor))) return "";
  const bool is_down = !is_inner && is_targeted(module + "down_proj", config.lora.targets);
  return module + (is_down ? "down_proj." : "gate_up_proj.") + factor_name(is_a(factor) != config.swaps_expert_factors);
}

ParamSource expert_factor_source(std::shared_ptr<const WeightFiles> files, const std::string& stored,
                                 const ParamSpec& spec, const AdapterConfig& config) {
  const Factor factor(spec, config);
  files->require({&stored, 1}, factor.stored_shape());
  return [files = std::move(files), stored, factor](const ParamSpec& whole, Range elements, float* out) {
    std::vector<float> values(whole.size());
    files->read(stored, {0, whole.size()}, DType::fp32, values.data());
    for (int64_t i = elements.begin; i < elements.end; ++i) out[i - elements.begin] = values[factor.stored(i)];
  };
}

void convert_expert_factors(AdapterContents& contents, std::span<const ParamSpec> parameters) {
  if (std::ranges::none_of(parameters, &ParamSpec::experts)) return;
  AdapterConfig& config = contents.config;
  config.lora.targets = exact_targets(parameters);
  std::map<std::string, std::pair<ParamSpec, Factor>> originals;
  for (ParamSpec& spec : contents.parameters) {
    spec.pieces.clear();
    if (spec.experts == 0 || !spec.adapter) continue;
    const Factor factor(spec, config);
    const std::string module = spec.tensor.substr(0, spec.tensor.find(experts_module) + experts_module.size());
    const bool is_inner =
        spec.tensor.starts_with(module + "gate_up_proj") && is_targeted(module + "down_proj", config.lora.targets);
    const std::string name = module + std::string(is_inner ? inner_wrapper : "") + factor_name(factor.stored_is_a);
    originals.emplace(name, std::pair(spec, factor));
    const std::vector<int64_t> shape = factor.stored_shape();
    spec = {.tensor = name, .stored_shape = shape, .rows = shape[0], .cols = shape[1], .local = {0, shape[0]}};
  }
  contents.source = [originals, ours = contents.source](const ParamSpec& spec, Range elements, float* out) {
    if (!originals.contains(spec.tensor)) return ours(spec, elements, out);
    const auto& [original, factor] = originals.at(spec.tensor);
    std::vector<float> values(original.size());
    ours(original, {0, original.size()}, values.data());
    for (int64_t i = 0; i < original.size(); ++i) {
      const int64_t place = factor.stored(i);
      if (place >= elements.begin && place < elements.end) out[place - elements.begin] = values[i];
    }
  };
}

}  // namespace trainer
