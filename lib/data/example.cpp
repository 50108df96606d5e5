#include "data/example.h"

#include <iterator>
#include <memory>
#include <utility>

#include "data/characters.h"
#include "data/fields.h"

namespace trainer {
namespace {

JsonValue parse(simdjson::dom::parser& parser, std::string_view json, std::string_view subject = "is") {
  JsonValue value;
  if (const auto error = parser.parse(json.data(), json.size()).get(value)) {
    throw RowError("{} not valid JSON: {}", subject, simdjson::error_message(error));
  }
  return value;
}

/// The items of a list, which may be written as JSON inside a string, as it is in a CSV cell. They last until the next
/// use of `spare`.
simdjson::dom::array list_in(JsonValue value, const RowField& field, simdjson::dom::parser& spare) {
  if (value.is_null() || (value.is_string() && trimmed(std::string_view(value)).empty())) return parse(spare, "[]");
  if (value.is_string()) {
    value = parse(spare, std::string_view(value), std::format("has text in \"{}\" that is", field.name()));
  }
  if (!value.is_array()) throw RowError("has {} in \"{}\", which must be a list", kind_of(value), field.name());
  return value;
}

/// Rows that hold a whole document, as text or as ids.
class Documents {
 public:
  explicit Documents(const DataConfig& config) : text_(config.text_field) {}

  WantedFields wanted() const {
    std::vector<std::string> names = text_.roots();
    names.insert(names.end(), {ids_.name(), labels_.name(), attended_.name()});
    return {names, text_.name()};
  }

  static std::string closing() { return ""; }

  Example read(JsonValue row) {
    const auto text = text_.name() == ids_.name() ? std::nullopt : text_.find(row);
    if (text && text->is_string() && !std::string_view(*text).empty()) return {.text = std::string_view(*text)};
    if (text && text->is_array() && text_.name() != "text") return read_ids(row, text_);
    if (text && !text->is_string() && !text->is_null()) {
      throw RowError("has {} in \"{}\", which must be text", kind_of(*text), text_.name());
    }
    if (ids_.find(row)) return read_ids(row, ids_);
    text_.get(row, "name the one with the text in data.text_field, or set data.completion or data.chat");
    return {};
  }

 private:
  std::vector<int64_t> integers(JsonValue value, const RowField& field) {
    std::vector<int64_t> numbers;
    for (const JsonValue item : list_in(value, field, spare_)) {
      if (item.get(numbers.emplace_back()) == simdjson::SUCCESS) continue;
      throw RowError("has {} in \"{}\", which must hold whole numbers", excerpt(simdjson::minify(item)), field.name());
    }
    return numbers;
  }

  /// A list with one number a token, or none if the row has no such list.
  std::vector<int64_t> companion(JsonValue row, const RowField& field, size_t size) {
    const auto value = field.find(row);
    if (!value || !(value->is_array() || (value->is_string() && std::string_view(*value).starts_with('[')))) return {};
    std::vector<int64_t> numbers = integers(*value, field);
    if (numbers.size() == size) return numbers;
    throw RowError("has {} ids but {} values in \"{}\"; they must be as many", size, numbers.size(), field.name());
  }

  Example read_ids(JsonValue row, const RowField& field) {
    constexpr int64_t no_label = -100;
    const std::vector<int64_t> ids = integers(*field.find(row), field);
    const std::vector<int64_t> labels = companion(row, labels_, ids.size());
    const std::vector<int64_t> attended = companion(row, attended_, ids.size());
    Example example;
    for (size_t i = 0; i < ids.size(); ++i) {
      if (!attended.empty() && attended[i] == 0) continue;
      example.ids.push_back(ids[i]);
      if (labels.empty()) continue;
      if (labels[i] != no_label && labels[i] != ids[i]) {
        throw RowError("has the label {} for the id {}; a label is its id, unshifted, or -100", labels[i], ids[i]);
      }
      example.ignored.push_back(labels[i] == no_label);
    }
    return example;
  }

  RowField text_;
  RowField ids_{"input_ids"};
  RowField labels_{"labels"};
  RowField attended_{"attention_mask"};
  simdjson::dom::parser spare_;
};

/// Rows whose fields fill a prompt and a completion.
class Instructions {
 public:
  explicit Instructions(const DataConfig& config)
      : prompt_("data.prompt", config.prompt.value_or("")), completion_("data.completion", *config.completion) {
    if (completion_.fields().empty()) {
      throw SettingError("data.completion", "is {}, which names no field; put one in braces, as in \"{{output}}\"",
                         excerpt(*config.completion));
    }
    if (config.prompt && prompt_.fields().empty()) {
      throw SettingError("data.prompt", "is {}, which names no field; put one in braces, as in \"{{instruction}}\"",
                         excerpt(*config.prompt));
    }
    for (const std::string& literal : completion_.literals()) fixed_size_ += literal.size();
  }

  WantedFields wanted() const {
    WantedFields wanted;
    for (const Template* part : {&prompt_, &completion_}) {
      for (const RowField& field : part->fields()) std::ranges::copy(field.roots(), std::back_inserter(wanted.names));
    }
    return wanted;
  }

  std::string closing() const { return completion_.literals().back(); }

  Example read(JsonValue row) const {
    Turn turn{prompt_.fill(row), completion_.fill(row)};
    if (turn.completion.size() == fixed_size_) return {.unanswered = true};
    return {.turns = {std::move(turn)}};
  }

 private:
  Template prompt_;
  Template completion_;
  size_t fixed_size_ = 0;  ///< of a completion whose fields are all empty
};

std::string preset_template(ChatPreset preset, std::string_view role) {
  if (preset == ChatPreset::chatml) return std::format("<|im_start|>{}\n{{content}}<|im_end|>\n", role);
  return std::format("<|start_header_id|>{}<|end_header_id|>\n\n{{content}}<|eot_id|>",
                     role == "tool" ? "ipython" : role);
}

/// Rows that hold a list of messages.
class Conversations {
 public:
  explicit Conversations(const DataConfig& config)
      : messages_(config.messages_field), trims_(config.chat == ChatPreset::llama3) {
    add_role("system", "developer", config.roles.system, config.chat);
    add_role("user", "human", config.roles.user, config.chat);
    add_role("tool", "ipython", config.roles.tool, config.chat);
    add_role("assistant", "gpt", config.roles.assistant, config.chat);
    if (roles_.back().name != "assistant") {
      throw SettingError("data.assistant_template",
                         "is missing, though other roles have templates; set it or data.chat");
    }
  }

  WantedFields wanted() const { return {messages_.roots()}; }
  std::string closing() const { return roles_.back().after; }

  Example read(JsonValue row) {
    const JsonValue messages = messages_.get(row, "name the list of messages in data.messages_field");
    Example example;
    std::string prompt;
    for (const JsonValue message : list_in(messages, messages_, spare_)) {
      const Role& role = role_of(message);
      std::string_view content = text_of(message, content_, value_);
      if (trims_) content = trimmed(content);
      prompt += role.before;
      if (&role == &roles_.back() && !content.empty()) {
        example.turns.push_back({std::exchange(prompt, ""), std::string(content) + role.after});
      } else {
        prompt.append(content).append(role.after);
      }
    }
    example.unanswered = example.turns.empty() && !prompt.empty();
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

  const Role& role_of(JsonValue message) const {
    const std::string_view name = text_of(message, role_, from_);
    for (const Role& role : roles_) {
      if (same_name(name, role.name) || same_name(name, role.alias)) return role;
    }
    std::vector<std::string> names;
    std::ranges::transform(roles_, std::back_inserter(names), &Role::name);
    throw RowError("has the role {}, but there are templates only for {}", excerpt(name), list_of(names, "and"));
  }

  RowField messages_;
  RowField role_{"role"};
  RowField from_{"from"};
  RowField content_{"content"};
  RowField value_{"value"};
  bool trims_;
  std::vector<Role> roles_;  ///< the assistant's comes last
  simdjson::dom::parser spare_;
};

template <class Layout>
ExampleReader reader_of(const DataConfig& config) {
  const auto layout = std::make_shared<Layout>(config);
  return {layout->wanted(), layout->closing(),
          [layout, parser = std::make_shared<simdjson::dom::parser>()](const Row& row) {
            const JsonValue value = parse(*parser, row.content);
            return row.kind == Row::Kind::remainder ? Example{} : layout->read(value);
          }};
}

}  // namespace

ExampleReader example_reader(const DataConfig& config) {
  const RoleTemplates& roles = config.roles;
  const bool is_chat = config.chat || roles.system || roles.user || roles.assistant || roles.tool;
  if (config.prompt && !config.completion) {
    throw SettingError("data.prompt", "is set without data.completion; add one, such as \"{{output}}\"");
  }
  if (config.completion && is_chat) {
    throw SettingError("data.completion", "cannot be combined with data.chat or a role's template; remove one of them");
  }
  if (is_chat) return reader_of<Conversations>(config);
  return config.completion ? reader_of<Instructions>(config) : reader_of<Documents>(config);
}

}  // namespace trainer
