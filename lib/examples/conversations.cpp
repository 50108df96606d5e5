#include <array>
#include <iterator>
#include <utility>

#include "examples/layout.h"
#include "readers/characters.h"

namespace trainer {
namespace {

std::string preset_template(ChatPreset preset, std::string_view role) {
  if (preset == ChatPreset::chatml) return format_text("<|im_start|>{}\n{{content}}<|im_end|>\n", role);
  return format_text("<|start_header_id|>{}<|end_header_id|>\n\n{{content}}<|eot_id|>",
                     role == "tool" ? "ipython" : role);
}

/// Whether `parent` has the field, and it holds more than null, or an empty text or list.
bool has_filled(JsonValue parent, const RowField& field) {
  const std::optional<JsonValue> value = field.find(parent);
  if (!value || value->is_null()) return false;
  if (value->is_array()) return simdjson::dom::array(*value).size() > 0;
  return !value->is_string() || !(trimmed(std::string_view(*value)).empty() || std::string_view(*value) == "[]");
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

/// Rows that hold a list of messages.
class Conversations final : public RowLayout {
 public:
  explicit Conversations(const DataConfig& config)
      : messages_(config.messages_field),
        trims_(config.chat == ChatPreset::llama3),
        reads_extras_(!config.is_version_1()) {
    add_role("system", "developer", config.roles.system, config.chat);
    add_role("user", "human", config.roles.user, config.chat);
    add_role("tool", "ipython", config.roles.tool, config.chat);
    add_role("assistant", "gpt", config.roles.assistant, config.chat);
    if (roles_.back().name != "assistant") {
      throw SettingError("data.assistant_template",
                         "is missing, though other roles have templates; set it or data.chat");
    }
  }

  WantedFields wanted() const override {
    WantedFields wanted{messages_.roots()};
    if (reads_extras_) wanted.names.insert(wanted.names.end(), {system_.name(), tools_.name()});
    return wanted;
  }

  std::string closing() const override { return roles_.back().after; }

  std::string as_jinja(const std::string& bos) const {
    std::string text = "{%- set text -%}\n{%- for message in messages -%}\n";
    for (const Role& role : roles_) {
      text += format_text("{{%- {} message['role'] in ['{}', '{}'] -%}}\n{{{{- {} + message['content']{} + {} -}}}}\n",
                          &role == &roles_.front() ? "if" : "elif", role.name, role.alias, jinja_string(role.before),
                          trims_ ? " | trim" : "", jinja_string(role.after));
    }
    return text + format_text(R"({{%- else -%}}
{{{{- raise_exception('The model was not trained on the role ' + message['role']) -}}}}
{{%- endif -%}}
{{%- endfor -%}}
{{%- if add_generation_prompt -%}}{{{{- {0} -}}}}{{%- endif -%}}
{{%- endset -%}}
{{{{- text if text.startswith({1}) else {1} + text -}}}}
)",
                              jinja_string(roles_.back().before), jinja_string(bos));
  }

  Example read(JsonValue row) override {
    const JsonValue field = messages_.get(row, "name the list of messages in data.messages_field");
    const simdjson::dom::array messages = list_in(field, messages_, spare_);
    Example example;
    if (messages.size() == 0) return example;
    std::string prompt = system_prompt(row, *messages.begin());
    for (const JsonValue message : messages) {
      check_extras(message, example.remarks);
      const Role& role = role_named(text_of(message, role_, from_));
      const std::string_view content = as_written(text_of(message, content_, value_));
      prompt += role.before;
      if (&role == &roles_.back() && !content.empty() && is_learnt(message)) {
        example.turns.push_back({std::exchange(prompt, ""), std::string(content) + role.after});
      } else {
        prompt.append(content).append(role.after);
      }
    }
    if (!prompt.empty()) example.remarks[example.turns.empty() ? Remark::unanswered : Remark::trailing_messages] = 1;
    if (has_filled(row, tools_)) example.remarks[Remark::tools] = 1;
    return example;
  }

 private:
  struct Role {
    std::string name;
    std::string alias;
    std::string before;
    std::string after;
  };

  void add_role(const std::string& name, const std::string& alias, const std::optional<std::string>& source,
                std::optional<ChatPreset> preset) {
    if (!source && !preset) return;
    const std::string key = "data." + name + "_template";
    const Template form(key, source ? *source : preset_template(*preset, name));
    if (form.fields().size() != 1 || form.fields()[0].name() != "content") {
      throw SettingError(key, "is {}, but must hold {{content}} once and no other field", excerpt(*source));
    }
    roles_.push_back({name, alias, form.literals()[0], form.literals()[1]});
  }

  std::string_view as_written(std::string_view content) const { return trims_ ? trimmed(content) : content; }

  /// ShareGPT keeps it beside the messages. A conversation that opens with its own has no need of it.
  std::string system_prompt(JsonValue row, JsonValue first_message) const {
    if (!reads_extras_ || !has_filled(row, system_)) return "";
    const JsonValue text = *system_.find(row);
    if (!text.is_string()) throw RowError("has {} in \"system\", which must be text", kind_of(text));
    const Role& role = role_named("system");
    if (&role_named(text_of(first_message, role_, from_)) == &role) return "";
    return role.before + std::string(as_written(std::string_view(text))) + role.after;
  }

  /// Looks at what a message has beside its role and content.
  void check_extras(JsonValue message, Remarks& remarks) const {
    const auto is_there = [&](const RowField& field) { return has_filled(message, field); };
    if (std::ranges::any_of(reasoning_, is_there)) remarks[Remark::reasoning] = 1;
    if (const auto* calls = std::ranges::find_if(calls_, is_there); reads_extras_ && calls != calls_.end()) {
      throw RowError(R"(has a message with "{}", which the templates cannot write; spell the calls out in "content")",
                     calls->name());
    }
  }

  bool is_learnt(JsonValue message) const {
    return !reads_extras_ || std::ranges::all_of(switches_, [&](const RowField& field) {
      return !has_filled(message, field) || flag_in(*field.find(message), field);
    });
  }

  /// `alias` is the field's name in ShareGPT's layout.
  static std::string_view text_of(JsonValue message, const RowField& field, const RowField& alias) {
    const RowField& used = !field.find(message) && alias.find(message) ? alias : field;
    if (!used.find(message) || !message.is_object()) {
      throw RowError(R"(has the message {}; a message is an object with "role" and "content")",
                     excerpt(simdjson::minify(message)));
    }
    const JsonValue value = *used.find(message);
    if (std::string_view text; value.get(text) == simdjson::SUCCESS) return text;
    if (value.is_null()) return "";
    throw RowError("has {} as a message's \"{}\", which must be text", kind_of(value), used.name());
  }

  const Role& role_named(std::string_view name) const {
    for (const Role& role : roles_) {
      if (same_name(name, role.name) || same_name(name, role.alias)) return role;
    }
    std::vector<std::string> names;
    std::ranges::transform(roles_, std::back_inserter(names), &Role::name);
    throw RowError("has the role {}, but there are templates only for {}", excerpt(name), list_of(names, "and"));
  }

  RowField messages_;
  RowField system_{"system"};
  RowField tools_{"tools"};
  RowField role_{"role"};
  RowField from_{"from"};
  RowField content_{"content"};
  RowField value_{"value"};
  std::array<RowField, 2> calls_{RowField("tool_calls"), RowField("function_call")};
  std::array<RowField, 3> reasoning_{RowField("reasoning_content"), RowField("reasoning"), RowField("thinking")};
  std::array<RowField, 4> switches_{RowField("weight"), RowField("train"), RowField("training"), RowField("loss")};
  bool trims_;
  bool reads_extras_;
  std::vector<Role> roles_;  ///< the assistant's comes last
  simdjson::dom::parser spare_;
};

}  // namespace

std::string chat_template(const DataConfig& config, const std::string& bos) {
  return Conversations(config).as_jinja(bos);
}

std::unique_ptr<RowLayout> conversation_layout(const DataConfig& config) {
  return std::make_unique<Conversations>(config);
}

}  // namespace trainer
