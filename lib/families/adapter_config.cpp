#include "families/adapter_config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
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
  constexpr std::array<std::string_view, 26> understood{"alpha_pattern",
                                                        "auto_mapping",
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
                                                        "rank_pattern",
                                                        "revision",
                                                        "runtime_config",
                                                        "target_modules",
                                                        "target_parameters",
                                                        "task_type",
                                                        "trainable_token_indices",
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
  if (!config.is_on(key) && targets.empty()) config.refuse(key, "but must name the adapted modules");
  if (!config.is_text(key)) {
    std::ranges::move(config.texts(key).value_or(std::vector<std::string>{}), std::back_inserter(targets));
  } else if (config.text(key) == "all-linear") {
    if (!targets.empty()) config.refuse(key, "but beside target_parameters it must list the adapted modules");
    targets = {"all-linear"};
  }
  return targets;
}

/// In the file's order, which `config` does not keep.
std::vector<std::pair<std::string, double>> read_pattern(const JsonConfig& config, const std::string& key,
                                                         const nlohmann::ordered_json& file) {
  std::vector<std::pair<std::string, double>> values;
  if (!config.is_on(key)) return values;
  const JsonConfig section = config.section(key);
  for (const auto& entry : file.at(key).items()) {
    const std::string& pattern = entry.key();
    const std::optional<double> value = key == "rank_pattern"
                                            ? std::optional<double>(section.integer(pattern, 1, 65536))
                                            : section.number(pattern, 0, 1e9);
    if (value) values.emplace_back(pattern, *value);
  }
  return values;
}

std::map<std::string, std::vector<int64_t>> read_token_indices(const JsonConfig& config, bool by_module) {
  const std::string key = "trainable_token_indices";
  std::map<std::string, std::vector<int64_t>> indices;
  if (!config.is_on(key)) return indices;
  const JsonConfig section = by_module ? config.section(key) : JsonConfig();
  if (!by_module) indices[""] = *config.integers(key);
  for (const std::string& module : section.keys()) {
    if (section.is_on(module)) indices[module] = *section.integers(module);
  }
  for (const auto& [module, tokens] : indices) {
    const std::set<int64_t> distinct(tokens.begin(), tokens.end());
    if (distinct.size() < tokens.size() || *distinct.begin() < 0 || *distinct.rbegin() >= INT32_MAX) {
      config.refuse(key, "but must list ids of tokens, each once");
    }
  }
  return indices;
}

/// PEFT declares alpha an integer, and some servers insist on one where it can be.
JsonConfig::Value alpha_value(double alpha) {
  const int64_t whole = std::llround(alpha);
  return whole == alpha ? JsonConfig::Value(whole) : alpha;
}

void write_patterns(const LoraConfig& lora, JsonConfig& config) {
  if (lora.shapes.empty()) return;
  JsonConfig ranks, alphas;
  for (const auto& [module, shape] : lora.shapes) {
    if (shape.rank != lora.rank) ranks.set(module, shape.rank);
    if (shape.alpha != lora.alpha) alphas.set(module, alpha_value(shape.alpha));
  }
  config.set("rank_pattern", ranks);
  config.set("alpha_pattern", alphas);
}

void write_token_indices(const std::map<std::string, std::vector<int64_t>>& indices, JsonConfig& config) {
  if (indices.empty()) return;
  if (indices.contains("")) return config.set("trainable_token_indices", indices.at(""));
  JsonConfig by_module;
  for (const auto& [module, tokens] : indices) by_module.set(module, tokens);
  config.set("trainable_token_indices", by_module);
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
    const bool rank_stabilised = config.flag("use_rslora") == true;
    if (rank_stabilised) lora.alpha *= std::sqrt(lora.rank);
    const bool has_pattern = config.is_text("target_modules") && config.text("target_modules") != "all-linear";
    const auto file = nlohmann::ordered_json::parse(text);
    return {lora,
            config.text("base_model_name_or_path").value_or(""),
            config.text("revision").value_or(""),
            config.texts("modules_to_save").value_or(std::vector<std::string>{}),
            config.text("peft_version").value_or("").starts_with("0.18"),
            read_token_indices(config, file.value("trainable_token_indices", nlohmann::ordered_json()).is_object()),
            has_pattern ? *config.text("target_modules") : "",
            read_pattern(config, "rank_pattern", file),
            read_pattern(config, "alpha_pattern", file),
            rank_stabilised};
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
  config.set("lora_alpha", alpha_value(lora.alpha));
  write_patterns(lora, config);
  write_token_indices(adapter.token_indices, config);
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
