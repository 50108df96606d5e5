#include "planner/plan_text.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "config/describe.h"
#include "model/mixers/context.h"
#include "planner/recipe.h"

namespace trainer {
namespace {

using Json = nlohmann::ordered_json;

std::array<std::pair<std::string_view, int64_t>, 6> items_of(const Forecast& forecast) {
  return {{{"weights", forecast.weights},
           {"gradients", forecast.gradients},
           {"optimizer", forecast.optimizer},
           {"activations", forecast.activations},
           {"buffers", forecast.buffers},
           {"runtime", forecast.runtime}}};
}

double tokens_per_second(const Plan& plan, const Recipe& recipe) {
  return static_cast<double>(recipe.batch_size * recipe.sequence_tokens()) / plan.forecast.seconds;
}

/// Two significant digits, as befits an estimate.
std::string speed_text(const Plan& plan, const Recipe& recipe) {
  const double speed = tokens_per_second(plan, recipe);
  const double unit = std::max(1.0, std::pow(10, std::floor(std::log10(speed)) - 1));
  return format_count(std::llround(std::round(speed / unit) * unit));
}

std::string activation_advice(const Plan& plan, const Recipe& recipe, const Hardware& hardware) {
  const Layout& layout = plan.layout;
  std::vector<std::string> levers;
  if (layout.micro_batch_size > 1) levers.emplace_back("a smaller micro_batch_size");
  if (layout.wave > 1) levers.emplace_back("wave: 1");
  if (layout.recompute != Recompute::full || layout.recomputed_blocks < recipe.architecture.layers)
    levers.emplace_back("recompute: full");
  if (layout.recompute == Recompute::full) {
    const int64_t chunk = usual_mlp_chunk(context_tokens(recipe, layout), hardware.kind);
    if (layout.mlp_chunk == 0 && chunk > 0) levers.push_back(format_text("mlp_chunk: {}", chunk));
    if (layout.placement.offload != Offload::all)
      levers.emplace_back(hardware.kind == DeviceKind::cuda ? "offload: all" : "offload: all with an offload_path");
  }
  if (layout.logit_bytes > least_logit_bytes(DeviceKind::cuda)) levers.emplace_back("smaller logits");
  if (recipe.architecture.splits_heads(2 * layout.mesh.tensor))
    levers.push_back(format_text("tensor: {}", 2 * layout.mesh.tensor));
  const std::vector<int> degrees = context_degrees(recipe.architecture, layout.mesh.tensor);
  const std::vector<int> at_hand = context_choices(plan.config.parallel, recipe.architecture, hardware);
  if (at_hand.back() > layout.mesh.context) {
    levers.push_back(format_text("context: {}", *std::ranges::upper_bound(at_hand, layout.mesh.context)));
  } else if (degrees.back() > layout.mesh.context) {
    levers.push_back(
        format_text("context: {} (on more ranks)", *std::ranges::upper_bound(degrees, layout.mesh.context)));
  }
  if (levers.size() < 2) levers.emplace_back("a shorter sequence_length");
  return format_text("more ranks won't lower this; {} will", list_of(levers));
}

/// A GPU's fused kernels have no soft cap; see kernels/capped_attention.h.
std::string soft_cap_text(const Plan& plan, Recipe recipe, const Hardware& hardware) {
  if (hardware.kind == DeviceKind::cpu || recipe.architecture.score_cap == 0) return "";
  const Forecast capped = forecast(recipe, plan.layout, hardware, Detail::sampled);
  recipe.architecture.score_cap = 0;
  const Forecast fused = forecast(recipe, plan.layout, hardware, Detail::sampled);
  return format_text(
      "Attention runs as GEMMs, since its scores have a soft cap. That makes a step {:.0f}% longer than "
      "a fused kernel would.\n",
      100 * (capped.seconds / fused.seconds - 1));
}

std::string state_advice(const Plan& plan, const Recipe& recipe, const Hardware& hardware) {
  const Layout& layout = plan.layout;
  std::vector<std::string> levers{layout.placement.shard_weights                ? "more ranks"
                                  : layout.mesh.replica * layout.mesh.shard > 1 ? "sharding: zero3"
                                                                                : "more ranks with sharding: zero3"};
  if (layout.placement.offload != Offload::all) {
    levers.emplace_back(hardware.kind == DeviceKind::cpu && !layout.placement.offload_folder
                            ? "offload with an offload_path"
                            : "offload");
  }
  if (!recipe.tuning.lora) levers.emplace_back("lora");
  if (recipe.tuning.lora && recipe.tuning.lora->base != BaseStorage::nf4) levers.emplace_back("lora.base: nf4");
  return format_text("recomputation won't lower this; {} will", list_of(levers));
}

std::string advice_text(const Plan& plan, const Recipe& recipe, const Hardware& hardware) {
  const Forecast& f = plan.forecast;
  const int64_t state = f.weights + f.gradients + f.optimizer;
  const int64_t largest = std::max({state, f.activations, f.buffers, f.runtime});
  const int64_t percent = (100 * largest + f.peak() / 2) / f.peak();
  if (largest == f.activations)
    return format_text("Activations are {}%: {}.", percent, activation_advice(plan, recipe, hardware));
  if (largest == state)
    return format_text("Weights, gradients and optimizer state are {}%: {}.", percent,
                       state_advice(plan, recipe, hardware));
  if (largest == f.buffers)
    return format_text("Buffers for whole units are {}%: unit: sublayer or tensor parallelism makes them smaller.",
                       percent);
  if (hardware.kind == DeviceKind::cuda && usual_mlp_chunk(context_tokens(recipe, plan.layout), hardware.kind) > 0)
    return format_text("The runtime is {}%, with attention's temporaries: tensor or context makes those smaller.",
                       percent);
  return format_text("The runtime is {}%: this job is small.", percent);
}

Json config_json(const RunConfig& config) {
  Json json;
  for (const auto& [key, text] : flatten(config)) {
    const size_t dot = key.find('.');
    Json value = Json::parse(text, nullptr, false);
    (dot == std::string::npos ? json[key] : json[key.substr(0, dot)][key.substr(dot + 1)]) =
        value.is_discarded() ? Json(text) : value;
  }
  return json;
}

}  // namespace

std::string settings_text(const Plan& plan) {
  const Layout& layout = plan.layout;
  const auto values = flatten(plan.config);
  std::string text = "sharding: " + values.at("parallel.sharding");
  if (layout.mesh.replica > 1 && layout.mesh.shard > 1) text += format_text(", shard_group: {}", layout.mesh.shard);
  if (layout.mesh.tensor > 1) text += format_text(", tensor: {}", layout.mesh.tensor);
  if (layout.mesh.context > 1) text += format_text(", context: {}", layout.mesh.context);
  if (layout.mesh.expert > 1) text += format_text(", expert: {}", layout.mesh.expert);
  if (layout.mesh.pipeline > 1)
    text += format_text(", pipeline: {} ({})", layout.mesh.pipeline, values.at("parallel.schedule"));
  text += format_text(", micro_batch_size: {}", layout.micro_batch_size);
  if (layout.wave > 1) text += format_text(", wave: {}", layout.wave);
  if (plan.config.privacy) text += ", privacy.method: " + values.at("privacy.method");
  if (layout.recompute != Recompute::none)
    text += format_text(", recompute: {} ({} blocks)", values.at("memory.recompute"), layout.recomputed_blocks);
  if (layout.recompute == Recompute::full && layout.mlp_chunk > 0)
    text += format_text(", mlp_chunk: {}", layout.mlp_chunk);
  if (layout.placement.offload != Offload::none) {
    text += format_text(", offload: {} ({} units)", values.at("memory.offload"), layout.placement.offloaded_units);
  }
  if (layout.logit_bytes != least_logit_bytes(plan.config.device.value_or(DeviceKind::cpu)))
    text += ", logits: " + values.at("memory.logits");
  return text;
}

std::string summary_text(const Plan& plan, const Recipe& recipe, const Hardware& hardware) {
  constexpr int64_t bar_width = 40;
  const Forecast& f = plan.forecast;
  const int64_t limit = memory_limit(plan.config, hardware);
  std::string text = format_text("Plan for {} x {}, in {}: {}\n", hardware.ranks, hardware.name,
                                 recipe.fp8 ? "fp8" : name_of(recipe.type), settings_text(plan));
  for (const auto& [name, bytes] : items_of(f)) {
    const std::string bar((bar_width * bytes + f.peak() / 2) / f.peak(), '#');
    text += format_text("  {:<12}{:>10}{}{}\n", name, format_bytes(bytes), bar.empty() ? "" : "  ", bar);
  }
  const auto verdict = [](int64_t needed, int64_t free) {
    return format_text(", of {}: {}", format_bytes(free), needed <= free ? "it fits" : "IT DOES NOT FIT");
  };
  text += format_text("  {:<12}{:>10}  a rank{}\n", "peak", format_bytes(f.peak()), verdict(f.peak(), limit));
  if (f.host_memory > 0) {
    text += format_text("  {:<12}{:>10}  a rank, pinned{}\n", "host memory", format_bytes(f.host_memory),
                        hardware.host_memory == INT64_MAX ? "" : verdict(f.host_memory, hardware.host_memory));
  }
  if (f.disk > 0)
    text += format_text("  {:<12}{:>10}  a rank, in {}\n", "disk", format_bytes(f.disk),
                        *plan.layout.placement.offload_folder);
  if (const std::string links = links_text(hardware.links); !links.empty()) text += format_text("Links: {}.\n", links);
  text += format_text("Each step a rank sends {} to others and moves {} of offloaded tensors.\n",
                      format_bytes(f.sent_bytes), format_bytes(f.offloaded_bytes));
  text += format_text("Estimated speed: {} tokens/s", speed_text(plan, recipe));
  if (f.idle_share > 0) text += format_text(", with the pipeline idle {:.0f}% of the time", 100 * f.idle_share);
  return text + ".\n" + soft_cap_text(plan, recipe, hardware) + advice_text(plan, recipe, hardware);
}

std::string alternatives_text(std::span<const Plan> alternatives, const Recipe& recipe) {
  std::string text = format_text("{:>18}{:>12}  {}", "estimated tokens/s", "peak", "settings");
  for (const Plan& plan : alternatives) {
    text += format_text("\n{:>18}{:>12}  {}", speed_text(plan, recipe), format_bytes(plan.forecast.peak()),
                        settings_text(plan));
  }
  return text;
}

std::string remedy_text(const Plan& plan, std::span<const Plan> alternatives, const Hardware& hardware) {
  // Where only the host's memory is short, the caller has said so.
  const std::string host =
      plan.forecast.host_memory <= hardware.host_memory || plan.forecast.peak() <= memory_limit(plan.config, hardware)
          ? ""
          : format_text("It would offload {} to {} of free host memory. ", format_bytes(plan.forecast.host_memory),
                        format_bytes(hardware.host_memory));
  if (alternatives.empty()) {
    return format_text("{}No layout fits these ranks; use more ranks, {}lora or a shorter data.sequence_length", host,
                       plan.config.memory.offload_path ? "" : "memory.offload_path, ");
  }
  // Of those that fit, the fastest that keeps the degrees, since those decide how the job is launched.
  const auto same_degrees = std::ranges::find_if(alternatives, [&](const Plan& other) {
    return other.layout.mesh.tensor == plan.layout.mesh.tensor &&
           other.layout.mesh.context == plan.layout.mesh.context &&
           other.layout.mesh.pipeline == plan.layout.mesh.pipeline;
  });
  const Plan& nearest = same_degrees == alternatives.end() ? alternatives.front() : *same_degrees;
  return format_text("{}It fits in {} with {}; `trainer plan` shows more", host, format_bytes(nearest.forecast.peak()),
                     settings_text(nearest));
}

std::string plan_json(const Plan& plan, std::span<const Plan> alternatives, const Recipe& recipe,
                      const Hardware& hardware) {
  const Forecast& f = plan.forecast;
  Json json{{"fits", plan.fits},
            {"peak_memory_bytes", f.peak()},
            {"memory_limit_bytes", memory_limit(plan.config, hardware)}};
  for (const auto& [name, bytes] : items_of(f)) json["memory_bytes"][name] = bytes;
  json.update({{"host_memory_bytes", f.host_memory},
               {"disk_bytes", f.disk},
               {"sent_bytes_per_step", f.sent_bytes},
               {"offloaded_bytes_per_step", f.offloaded_bytes},
               {"estimated_tokens_per_second", tokens_per_second(plan, recipe)},
               {"pipeline_idle_share", f.idle_share},
               {"advice", advice_text(plan, recipe, hardware)},
               {"config", config_json(plan.config)},
               {"alternatives", Json::array()}});
  for (const Plan& other : alternatives) {
    json["alternatives"].push_back({{"settings", settings_text(other)},
                                    {"peak_memory_bytes", other.forecast.peak()},
                                    {"estimated_tokens_per_second", tokens_per_second(other, recipe)}});
  }
  return json.dump();
}

}  // namespace trainer
