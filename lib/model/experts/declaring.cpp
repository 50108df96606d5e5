// The part of the Catalogue that declares a block's experts. The names are those of Transformers 5's modules.

#include "base/error.h"
#include "model/catalogue.h"
#include "model/experts/mixture_layer.h"

namespace trainer {

ParamSpec Catalogue::stacked(const std::string& tensor, int64_t rows_each, int64_t cols) const {
  const int64_t experts = architecture_.mixture.experts;
  const Range own = cut_.own_experts(experts);
  return {.tensor = tensor,
          .stored_shape = {experts, rows_each, cols},
          .experts = experts,
          .rows = experts * rows_each,
          .cols = cols,
          .local = {own.begin * rows_each, own.end * rows_each},
          .spread = cut_.expert_degree > 1 ? Spread::by_expert : Spread::split};
}

/// A target may name the stacked tensor, or all of the modules that the hub's files have in its place.
bool Catalogue::is_stack_target(const std::string& experts, const Stack& stack) {
  bool is_named = is_target({.module = experts + "." + stack.name});
  for (const std::vector<std::string>& parts : {stack.parts, stack.stored_parts}) {
    const auto named = std::ranges::count_if(
        parts, [&](const std::string& part) { return is_target({.module = experts + "." + part}); });
    if (named > 0 && named < std::ssize(parts)) {
      throw SettingError("lora.targets", "has only one of {}, but in the experts they share an adapter; name both",
                         list_of(parts, "and"));
    }
    is_named = is_named || named > 0;
  }
  return is_named;
}

StackedLinear Catalogue::stack(const std::string& block, const Stack& of) {
  const std::string experts = block + "mlp.experts";
  const std::string module = experts + "." + of.name;
  ParamSpec weight = stacked(module, of.outputs, of.inputs);
  for (const std::string& part : of.stored_parts)
    weight.pieces.push_back(format_text("{}{}.experts.*.{}.weight", block, architecture_.mixture.stored_module, part));
  weight.fill = Fill::normal;
  const double depth = of.parts.size() == 1 ? 2 * static_cast<double>(architecture_.layers) : 1;
  weight.fill_scale = static_cast<float>(architecture_.init_std / std::sqrt(depth));
  weight.quantised = tuning_.lora && tuning_.lora->base == BaseStorage::nf4 && of.inputs % op::nf4_block == 0;
  StackedLinear linear{.weight = add(weight)};
  if (!is_stack_target(experts, of)) return linear;

  const LoraConfig& lora = *tuning_.lora;
  if (lora.dropout > 0) {
    throw SettingError("lora.dropout",
                       "is {}, but the experts' adapters can have no dropout, here or in PEFT; set it to 0, or name "
                       "only attention's modules in lora.targets",
                       lora.dropout);
  }
  decoder_.adapted_modules.push_back(module);
  const LoraConfig::Shape shape = lora.shape_of(module);
  ParamSpec a = stacked(module + ".lora_A.weight", shape.rank, of.inputs);
  ParamSpec b = stacked(module + ".lora_B.weight", of.outputs, shape.rank);
  a.adapter = b.adapter = true;
  a.fill = Fill::uniform;
  a.fill_scale = 1 / std::sqrt(static_cast<float>(of.inputs));
  linear.a = add(a);
  linear.b = add(b);
  linear.scale = shape.scale();
  return linear;
}

int Catalogue::gate(const std::string& block, const std::string& name, int64_t logits) {
  const std::string& stored_module = architecture_.mixture.stored_module;
  ParamSpec weight{.tensor = format_text("{}mlp.{}.weight", block, name),
                   .stored_shape = {logits, architecture_.hidden},
                   .rows = logits,
                   .cols = architecture_.hidden,
                   .local = {0, logits},
                   .fill = Fill::normal,
                   .fill_scale = static_cast<float>(architecture_.init_std)};
  if (stored_module != "mlp") weight.pieces = {format_text("{}{}.{}.weight", block, stored_module, name)};
  return add(weight);
}

// PEFT cannot both wrap a module and save it whole.
void Catalogue::check_expert_adapters() const {
  const auto any_trained = [&](bool adapter) {
    return std::ranges::any_of(decoder_.parameters, [&](const ParamSpec& spec) {
      return spec.experts > 0 && spec.adapter == adapter && spec.trained;
    });
  };
  if (any_trained(true) && any_trained(false)) {
    throw SettingError("train.unfreeze",
                       "trains the experts' weights beside adapters on them; narrow it, or name only attention's "
                       "modules in lora.targets");
  }
}

void Catalogue::declare_experts(MixtureLayer& layer, const std::string& block, op::Curve curve) {
  const Mixture& mixture = architecture_.mixture;
  const int64_t hidden = architecture_.hidden;
  layer.flushes_at_once = true;
  layer.router = {{gate(block, "gate", mixture.experts)}, mixture.experts, mixture.active, mixture.renormalises};
  layer.routed = {.experts = mixture.experts,
                  .active = mixture.active,
                  .own = cut_.own_experts(mixture.experts),
                  .width = mixture.width,
                  .curve = curve};
  layer.routed.gate_up = stack(
      block,
      {"gate_up_proj", {"gate_proj", "up_proj"}, {mixture.stored_gate, mixture.stored_up}, 2 * mixture.width, hidden});
  layer.routed.down = stack(block, {"down_proj", {"down_proj"}, {mixture.stored_down}, hidden, mixture.width});
  if (mixture.shared_width == 0) return;

  const auto attach_whole = [&](Linear& linear, const char* name) {
    attach(linear, {.module = block + "mlp.shared_expert." + name,
                    .width = mixture.shared_width,
                    .stored_width = mixture.shared_width,
                    .is_whole = true});
  };
  layer.shared.curve = curve;
  attach_whole(layer.shared.entry, "gate_proj");
  attach_whole(layer.shared.entry, "up_proj");
  attach_whole(layer.shared.exit, "down_proj");
  layer.shared.gate = {gate(block, "shared_expert_gate", 1)};
}

}  // namespace trainer
