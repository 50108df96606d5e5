#include "chat/template_source.h"

#include <chrono>
#include <nlohmann/json.hpp>

#include "readers/characters.h"
#include "readers/fields.h"

namespace trainer {
namespace {

using jinja::Json;

struct Role {
  std::string name;
  std::string alias;
  std::string before;
  std::string after;
};

bool is_preset(const DataConfig& config) { return config.chat == "chatml" || config.chat == "llama3"; }

std::string preset_template(std::string_view preset, std::string_view role) {
  if (preset == "chatml") return format_text("<|im_start|>{}\n{{content}}<|im_end|>\n", role);
  return format_text("<|start_header_id|>{}<|end_header_id|>\n\n{{content}}<|eot_id|>",
                     role == "tool" ? "ipython" : role);
}

/// The assistant's comes last.
std::vector<Role> roles_of(const DataConfig& config) {
  std::vector<Role> roles;
  const auto add = [&](const std::string& name, const char* alias, const std::optional<std::string>& source) {
    if (!source && !is_preset(config)) return;
    const std::string key = "data." + name + "_template";
    if (config.chat && !is_preset(config)) {
      throw SettingError(key, "cannot be combined with data.chat: {}; remove one of them", *config.chat);
    }
    const Template form(key, source ? *source : preset_template(*config.chat, name));
    if (form.fields().size() != 1 || form.fields()[0].name() != "content") {
      throw SettingError(key, "is {}, but must hold {{content}} once and no other field", excerpt(*source));
    }
    roles.push_back({name, alias, form.literals()[0], form.literals()[1]});
  };
  add("system", "developer", config.roles.system);
  add("user", "human", config.roles.user);
  add("tool", "ipython", config.roles.tool);
  add("assistant", "gpt", config.roles.assistant);
  if (roles.back().name == "assistant") return roles;
  throw SettingError("data.assistant_template", "is missing, though other roles have templates; set it or data.chat");
}

std::string jinja_string(std::string_view text) {
  std::string literal = "'";
  for (const char c : text) {
    if (c == '\n' || c == '\r') {
      literal += c == '\n' ? "\\n" : "\\r";
      continue;
    }
    if (c == '\\' || c == '\'') literal += '\\';
    literal += c;
  }
  return literal + "'";
}

TemplateSource template_of_roles(const DataConfig& config, const std::string& bos) {
  const std::vector<Role> roles = roles_of(config);
  const char* trim = config.chat != "llama3" ? "" : config.is_version_1() ? R"( | trim(' \t\n'))" : " | trim";
  std::string text = "{%- for message in messages -%}\n";
  std::vector<std::string> names;
  for (const Role& role : roles) {
    text += format_text("{{%- {} message['role'] in ['{}', '{}'] -%}}\n", names.empty() ? "if" : "elif", role.name,
                        role.alias);
    if (!bos.empty() && !role.before.starts_with(bos)) {
      text += format_text("{{%- if loop.first -%}}{{{{- {} -}}}}{{%- endif -%}}\n", jinja_string(bos));
    }
    const std::string rest = format_text("{{{{- message['content']{} + {} -}}}}", trim, jinja_string(role.after));
    text += format_text("{{{{- {} -}}}}{}\n", jinja_string(role.before),
                        &role == &roles.back() ? "{%- generation -%}" + rest + "{%- endgeneration -%}" : rest);
    names.push_back(role.name);
  }
  text += format_text(R"({{%- else -%}}
{{{{- raise_exception('A message has the role "' + message['role'] + '", but there are templates only for {}') -}}}}
{{%- endif -%}}
{{%- endfor -%}}
{{%- if add_generation_prompt -%}}{{{{- {} -}}}}{{%- endif -%}}
)",
                      list_of(names, "and"), jinja_string(roles.back().before));
  return {text, is_preset(config) ? *config.chat : "the roles' templates", roles.back().after};
}

std::string without_mark(std::string_view text) {
  return std::string(text.substr(text.starts_with(byte_order_mark) ? byte_order_mark.size() : 0));
}

/// The tokenizer has checked the syntax and the nesting of those that it needs.
Json settings_in(const Tokenizer& tokenizer, const char* name) {
  const Json settings = Json::parse(tokenizer.file(name).value_or("{}"), nullptr, false);
  return settings.is_object() ? settings : Json::object();
}

}  // namespace

bool uses_roles(const DataConfig& config) {
  const RoleTemplates& roles = config.roles;
  return is_preset(config) || roles.system || roles.user || roles.assistant || roles.tool;
}

std::optional<TemplateSource> named_template(const DataConfig& config, const std::string& bos) {
  if (uses_roles(config)) return template_of_roles(config, bos);
  if (!config.chat || config.chat == "auto") return std::nullopt;
  try {
    return TemplateSource{without_mark(read_text(expand_home(*config.chat))), *config.chat};
  } catch (const InputError& error) {
    throw SettingError("data.chat", "names a template that cannot be used: {}", error.what());
  }
}

jinja::Json special_tokens(const Tokenizer& tokenizer) {
  Json tokens = Json::object();
  for (const auto& [name, id] : {std::pair("bos_token", tokenizer.bos()), std::pair("eos_token", tokenizer.eos())}) {
    if (id) tokens[name] = tokenizer.decode({&*id, 1}, Piece::continuation);
  }
  const auto take_from = [&](const Json& settings) {
    for (const auto& [name, value] : settings.items()) {
      const Json& text = value.is_object() && value.contains("content") ? value["content"] : value;
      if (name.ends_with("_token") && text.is_string()) tokens[name] = text;
    }
  };
  const Json config = settings_in(tokenizer, "tokenizer_config.json");
  take_from(config);
  if (!config.contains("added_tokens_decoder")) take_from(settings_in(tokenizer, "special_tokens_map.json"));
  return tokens;
}

int64_t chat_date(const DataConfig& config) {
  using namespace std::chrono;
  return config.chat_date.value_or(floor<days>(system_clock::now()).time_since_epoch().count());
}

std::optional<TemplateSource> own_template(const Tokenizer& tokenizer, const std::string& name) {
  constexpr const char* main_file = "chat_template.jinja";
  const std::string file = name == "default" ? main_file : format_text("additional_chat_templates/{}.jinja", name);
  if (const auto text = tokenizer.file(file)) return TemplateSource{without_mark(*text), file};
  if (tokenizer.file(main_file)) return std::nullopt;  // Files replace all that the settings hold.
  Json found = settings_in(tokenizer, "tokenizer_config.json")["chat_template"];
  if (found.is_array()) {
    const auto is_named = [&](const Json& item) {
      return item.contains("template") && item.value("name", Json()) == name;
    };
    const auto named = std::find_if(found.begin(), found.end(), is_named);
    found = named == found.end() ? Json() : Json((*named)["template"]);
  } else if (found.is_object()) {
    found = found.value(name, Json());
  } else if (name != "default") {
    return std::nullopt;
  }
  if (!found.is_string()) return std::nullopt;
  return TemplateSource{found.get<std::string>(), "the chat_template of tokenizer_config.json"};
}

}  // namespace trainer
