#include "config/load.h"

#include "base/credentials.h"
#include "config/layers.h"
#include "config/options.h"
#include "config/sources.h"

namespace trainer {
namespace {

/// The start of a value, for a message.
std::string shown(const Yaml& value) {
  constexpr size_t longest = 80;
  const std::string text = yaml_line(value);
  return text.size() > longest ? format_text("{}...", text.substr(0, longest)) : text;
}

RunConfig read_values(const Settings& settings) {
  RunConfig config;
  if (settings.contains("lora")) config.lora.emplace();
  if (settings.contains("privacy")) config.privacy.emplace();
  if (settings.contains("preference")) config.preference.emplace();
  for (const Option& option : all_options()) {
    const auto setting = settings.find(option.key);
    if (setting == settings.end() || option.type.read(setting->second.value, config)) continue;
    const Yaml& value = setting->second.value;
    const bool wants_quotes = value.kind == Yaml::Kind::map && option.type.expects.starts_with("text");
    throw SettingError(option.key, "is {}; it must be {}{}", shown(value), option.type.expects,
                       wants_quotes ? ", in quotes if it holds braces or a colon" : "");
  }
  share_chat_settings(config.data);
  if (config.train.steps) config.train.epochs.reset();
  config.data.has_pairs = config.preference.has_value();
  config.data.labels_prompts = config.preference && config.preference->labels_prompt();
  if (!settings.contains("optimizer.lr"))
    config.optimizer.lr = OptimizerConfig::default_lr(config.lora.has_value(), config.preference.has_value());
  if (!config.model.shape.family.empty()) config.model.init = Init::random;
  return config;
}

void check_model_source(const ModelConfig& model) {
  if (model.path.empty() && model.shape.family.empty()) {
    throw SettingError("model", "needs either path, to read a model, or family, layers, hidden and heads, to make one");
  }
  if (!model.path.empty() && !model.shape.family.empty()) {
    throw SettingError("model.family", "makes a new model, but model.path names one to read; set one of them to null");
  }
}

/// A config is printed, recorded and published with the model.
void refuse_credentials(const RunConfig& config) {
  for (const char* key :
       {"output", "model.path", "model.revision", "model.tokenizer", "data.train", "data.validation"}) {
    const std::string value = find_option(key)->type.write(config);
    if (without_credentials(value) == value) continue;
    throw SettingError(key, "is {}, with a credential; name a path or a hub id, and put a token in HF_TOKEN",
                       without_credentials(value));
  }
}

void check_conditions(const RunConfig& config, const Settings& settings) {
  for (const Option& option : all_options()) {
    const bool applies = option.condition.holds(config);
    if (!(applies ? option.required : settings.contains(option.key))) continue;
    const std::string value = option.type.write(config);
    if (applies && value == option.default_text()) {
      throw SettingError(option.key, "is required; set it to {}. {}", option.type.expects, option.help);
    }
    if (!applies && value != option.default_text()) {
      throw SettingError(option.key, "is {}, but has an effect only with {}; remove it, or set it to null", value,
                         option.condition.text);
    }
  }
}

/// The best result and early stopping both go by validation losses along the run.
void check_evaluations(const RunConfig& config) {
  const TrainConfig& train = config.train;
  if (train.result == ResultChoice::last && !train.patience) return;
  const char* key = train.patience ? "train.patience" : "train.result";
  const std::string value = find_option(key)->type.write(config);
  if (const Option& validation = *find_option("data.validation");
      validation.type.write(config) == validation.default_text()) {
    throw SettingError(key, "is {}, which needs a validation loss; set data.validation", value);
  }
  if (train.eval_every) return;
  throw SettingError(
      key, "is {}, which needs evaluations to compare; set train.eval_every to a number of steps or epoch", value);
}

void check_combinations(const RunConfig& config, const Settings& settings) {
  const double lr = config.optimizer.lr;
  const double min_lr = config.optimizer.min_lr;
  if (min_lr > lr) {
    throw SettingError("optimizer.min_lr", "is {}, above optimizer.lr; use at most {}", spell_number(min_lr),
                       spell_number(lr));
  }
  const TrainConfig& train = config.train;
  if (train.batch_size && train.micro_batch_size > train.batch_size) {
    throw SettingError("train.micro_batch_size", "is {}, above train.batch_size; use at most {}, or auto",
                       *train.micro_batch_size, *train.batch_size);
  }
  if (const auto sharding = settings.find("parallel.sharding"); sharding != settings.end()) {
    if (lower_case(sharding->second.value.text).starts_with("hybrid") && !config.parallel.shard_group) {
      throw SettingError("parallel.sharding", "is {}, which needs parallel.shard_group; set it to the ranks on a host",
                         sharding->second.value.text);
    }
  }
  if (config.privacy && !config.privacy->epsilon && !config.privacy->noise_multiplier) {
    throw SettingError("privacy", "needs epsilon, or noise_multiplier in its place");
  }
  if (config.privacy && config.privacy->delta == 0) {
    throw SettingError("privacy.delta", "is 0, which Gaussian noise cannot give; use a value such as 1e-6");
  }
  if (config.lora && config.lora->targets.empty()) {
    throw SettingError("lora.targets", "is empty; name some modules, or use all-linear");
  }
}

/// An option's value as part of one folder name: "5e-5", "EleutherAI-gpt-j-6b", "0.9-0.999".
std::string name_part(const Yaml& value) {
  std::string name = value.kind == Yaml::Kind::null ? "null" : value.text;
  if (const size_t point = name.find(".0e"); point != std::string::npos && !value.quoted && parse_number(name)) {
    name.erase(point, 2);
  }
  for (const Yaml& item : value.items) name += (name.empty() ? "" : "-") + name_part(item);
  std::ranges::replace(name, '/', '-');
  return name;
}

std::string filled_output(const RunConfig& config) {
  constexpr size_t longest_path = 4096;
  std::string filled;
  for (std::string_view rest = config.output; !rest.empty();) {
    if (filled.size() > longest_path) throw SettingError("output", "is longer than a path can be; shorten it");
    if (!rest.starts_with('{') || rest.starts_with("{{")) {
      filled += rest.front();
      rest.remove_prefix(rest.starts_with("{{") || rest.starts_with("}}") ? 2 : 1);
      continue;
    }
    const size_t end = rest.find('}');
    if (end == std::string_view::npos)
      throw SettingError("output", "has a {{ that is never closed; write {{{{ for one");
    const std::string_view key = rest.substr(1, end - 1);
    const Option* option = find_option(key);
    if (option == nullptr) throw SettingError("output", "holds {{{}}}, which is no key; {}", key, suggest_key(key));
    if (key == "output") throw SettingError("output", "holds {{output}}, which is itself; remove that");
    if (!option->condition.holds(config)) {
      throw SettingError("output", "holds {{{}}}, which has a value only with {}", key, option->condition.text);
    }
    filled += name_part(parse_yaml(option->type.write(config), option->key));
    rest.remove_prefix(end + 1);
  }
  return expand_home(filled).string();
}

}  // namespace

InputError LoadedConfig::located(const SettingError& error) const {
  const auto origin = origins.find(error.key());
  return InputError("{}: {}", origin == origins.end() ? file.string() : origin->second, error.what());
}

RunConfig parse_config(const std::string& text, const std::string& origin) {
  const Settings settings = parse_layer(text, origin);
  RunConfig config = read_values(settings);
  if (!settings.contains("data.version")) config.data.version = 1;
  return config;
}

LoadedConfig load_config(const fs::path& file, std::span<const std::string> overrides) {
  const Settings settings = merge_layers(file, overrides);
  LoadedConfig loaded{.file = file, .overrides = {overrides.begin(), overrides.end()}};
  for (const auto& [key, setting] : settings) loaded.origins[key] = setting.origin;
  try {
    loaded.config = read_values(settings);
    for (const auto& [key, setting] : settings) loaded.config.given.insert(key);
    refuse_credentials(loaded.config);
    check_model_source(loaded.config.model);
    check_conditions(loaded.config, settings);
    check_combinations(loaded.config, settings);
    check_evaluations(loaded.config);
    loaded.config.output = filled_output(loaded.config);
  } catch (const SettingError& error) {
    throw loaded.located(error);
  }
  return loaded;
}

}  // namespace trainer
