#include "families/adapter_config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "families/json_config.h"

namespace trainer {
namespace {

/// PEFT's options are off when empty, so that any other key that is on, one of a later version too, changes the model.
void refuse_unsupported(const JsonConfig& config) {
  if (config.text("peft_type") != "LORA") config.refuse("peft_type", "but only LORA adapters can be read");
  if (config.text("task_type").value_or("CAUSAL_LM") != "CAUSAL_LM")
    config.refuse("task_type", "but must be CAUSAL_LM");
  if (config.text("bias").value_or("none") != "none") config.refuse("bias", "but only \"none\" is supported");
  if (config.is_text("init_lora_weights")) {
    const std::string method = *config.text("init_lora_weights");
    if (method != "gaussian" && method != "eva" && method != "orthogonal") {
      config.refuse("init_lora_weights",
                    "which changes the base model too; have PEFT convert the adapter to plain LoRA");
    }
  }
  constexpr std::array<std::string_view, 23> understood{"auto_mapping",
                                                        "base_model_name_or_path",
                                                        "bias",
                                                        "corda_config",
                                                        "eva_config",
                                                        "fan_in_fan_out",
                                                        "inference_mode",
                                                        "init_lora_weights",
                                                        "layers_pattern",
                                                        "lora_alpha",
                                                        "lora_dropout",
                                                        "megatron_core",
                                                        "modules_to_save",
                                                        "peft_type",
                                                        "peft_version",
                                                        "qalora_group_size",
                                                        "r",
                                                        "revision",
                                                        "runtime_config",
                                                        "target_modules",
                                                        "target_parameters",
                                                        "task_type",
                                                        "use_rslora"};
  for (const std::string& key : config.keys()) {
    // For this key alone, 0 is a choice: the first block.
    const bool on = config.is_on(key) ||
                    (key == "layers_to_transform" && !config.integers(key).value_or(std::vector<int64_t>{}).empty());
    if (on && std::ranges::find(understood, key) == understood.end()) {
      config.refuse(key, "which goes beyond plain LoRA; merge the adapter with PEFT and use the merged model");
    }
  }
}

bool names_experts(const std::string& target) {
  return target.ends_with("experts.gate_up_proj") || target.ends_with("experts.down_proj");
}

std::vector<std::string> read_targets(const JsonConfig& config) {
  const std::string key = "target_modules";
  std::vector<std::string> targets = config.texts("target_parameters").value_or(std::vector<std::string>{});
  if (!std::ranges::all_of(targets, names_experts))
    config.refuse("target_parameters", "but may only name the experts' gate_up_proj and down_proj");
  if (config.is_text(key) && config.text(key) == "all-linear" && targets.empty()) return {"all-linear"};
  if (config.is_text(key) || (!config.is_on(key) && targets.empty()))
    config.refuse(key, "but must be a list of the adapted modules' names");
  std::ranges::move(config.texts(key).value_or(std::vector<std::string>{}), std::back_inserter(targets));
  return targets;
}

std::vector<std::string> explicit_targets(const std::vector<std::string>& targets, const ModuleNames& names) {
  std::set<std::string> modules(targets.begin(), targets.end());
  if (modules.erase("all-linear") > 0) {
    for (const std::string& name :
         {names.query, names.key, names.value, names.attention_out, names.gate, names.up, names.down}) {
      if (!name.empty()) modules.insert(name.substr(name.rfind('.') + 1));
    }
  }
  return {modules.begin(), modules.end()};
}

}  // namespace

AdapterConfig read_adapter_config(const fs::path& adapter_config_json) {
  const std::string text = read_config_text(adapter_config_json);
  const JsonConfig config(text, adapter_config_json.string());
  try {
    refuse_unsupported(config);
    LoraConfig lora{.rank = config.integer("r", 1, 65536).value_or(8),
                    .alpha = config.number("lora_alpha", 0, 1e9).value_or(8),
                    .dropout = config.number("lora_dropout", 0, 1).value_or(0),
                    .targets = read_targets(config)};
    if (config.flag("use_rslora") == true) lora.alpha *= std::sqrt(lora.rank);
    return {lora, config.text("base_model_name_or_path").value_or(""), config.text("revision").value_or(""),
            config.texts("modules_to_save").value_or(std::vector<std::string>{}),
            config.text("peft_version").value_or("").starts_with("0.18")};
  } catch (const SettingError& error) {
    throw locate(error, adapter_config_json, text);
  }
}

std::string exported_adapter_config(const AdapterConfig& adapter, const Architecture& base) {
  const auto or_null = [](const auto& value) { return value.empty() ? JsonConfig::Value(nullptr) : value; };
  const LoraConfig& lora = adapter.lora;
  JsonConfig config;
  config.set("peft_type", "LORA");
  config.set("task_type", "CAUSAL_LM");
  config.set("base_model_name_or_path", or_null(adapter.base_model));
  config.set("revision", or_null(adapter.revision));
  config.set("r", lora.rank);
  // PEFT declares alpha an integer, and some servers insist on one where it can be.
  const int64_t whole_alpha = std::llround(lora.alpha);
  config.set("lora_alpha", whole_alpha == lora.alpha ? JsonConfig::Value(whole_alpha) : lora.alpha);
  config.set("lora_dropout", lora.dropout);
  std::vector<std::string> modules, stacked;
  for (const std::string& target : explicit_targets(lora.targets, base.names))
    (names_experts(target) ? stacked : modules).push_back(target);
  config.set("target_modules", modules);
  if (!stacked.empty()) config.set("target_parameters", stacked);
  if (!stacked.empty()) config.set("peft_version", adapter.swaps_expert_factors ? "0.18.0" : "0.19.0");
  config.set("modules_to_save", or_null(adapter.modules_to_save));
  config.set("fan_in_fan_out", base.stores_input_major);
  config.set("bias", "none");
  config.set("inference_mode", true);
  return config.dump();
}

}  // namespace trainer
