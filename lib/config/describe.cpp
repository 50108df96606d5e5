#include "config/describe.h"

#include "config/layers.h"
#include "config/options.h"

namespace trainer {
namespace {

using option_types::Absence;

/// `text` with `escape` before each of `characters`; with no escape, those are doubled.
std::string escaped(std::string_view text, std::string_view characters, std::optional<char> escape = {}) {
  std::string result;
  for (const char c : text) {
    if (characters.find(c) != std::string_view::npos) result += escape.value_or(c);
    result += c;
  }
  return result;
}

std::string default_of(const Option& option) { return option.required ? "required" : option.default_text(); }

std::string meaning_of(const Option& option) {
  return option.help + (option.condition.text.empty() ? "" : " Only with " + option.condition.text + ".");
}

/// Null passes everywhere, since it may remove what another file has set.
std::string schema_of(const Option& option) {
  const std::string description = format_text("{} Takes {}. {}", meaning_of(option), option.type.expects,
                                              option.required ? "Required." : "Default: " + option.default_text());
  return format_text(R"({{"description": "{}", "anyOf": [{}, {{"type": "null"}}]}})",
                     escaped(description, "\"\\", '\\'), option.type.schema);
}

void add_member(std::string& members, int depth, std::string_view name, std::string_view value) {
  members += format_text("{}\n{}\"{}\": {}", members.empty() ? "" : ",", std::string(2 * depth, ' '), name, value);
}

}  // namespace

std::map<std::string, std::string> flatten(const RunConfig& config) {
  std::map<std::string, std::string> values;
  for (const Option& option : all_options()) {
    if (option.condition.holds(config)) values[option.key] = option.type.write(config);
  }
  return values;
}

std::string with_doubled_braces(std::string_view text) { return escaped(text, "{}"); }

std::string to_yaml(const RunConfig& config) { return to_yaml(flatten(config)); }

std::string to_yaml(std::map<std::string, std::string> values) {
  if (values.contains("output")) values["output"] = with_doubled_braces(values["output"]);  // it is filled in already
  std::string text;
  std::string_view open_section;
  for (const Option& option : all_options()) {
    if (!values.contains(option.key)) continue;
    const std::string_view section = section_of(option.key);
    if (std::exchange(open_section, section) != section) text += format_text("\n{}:\n", section);
    const std::string name = section.empty() ? option.key : "  " + option.key.substr(section.size() + 1);
    text += format_text("{}: {}\n", name, values[option.key]);
  }
  return text;
}

std::vector<std::string> experiment_differences(const RunConfig& recorded, const RunConfig& current) {
  std::vector<std::string> lines;
  for (const Option& option : all_options()) {
    // Where a condition holds on one side only, the setting that it tests differs, and gets the line.
    if (option.affects != Affects::experiment || !option.condition.holds(recorded) ||
        !option.condition.holds(current)) {
      continue;
    }
    const std::string before = option.type.write(recorded);
    const std::string now = option.type.write(current);
    const bool left_open = option.type.absence == Absence::automatic && now == option.default_text();
    if (before != now && !left_open) lines.push_back(format_text("{} was {} and is now {}", option.key, before, now));
  }
  const auto compare_presence = [&](const std::string& section, bool before, bool now) {
    if (before != now) lines.push_back(section + (now ? " was absent and is now set" : " was set and is now absent"));
  };
  compare_presence("lora", recorded.lora.has_value(), current.lora.has_value());
  compare_presence("privacy", recorded.privacy.has_value(), current.privacy.has_value());
  compare_presence("preference", recorded.preference.has_value(), current.preference.has_value());
  return lines;
}

std::string options_help(std::string_view prefix) {
  std::string text;
  for (const Option& option : all_options()) {
    if (!option.key.starts_with(prefix)) continue;
    text += format_text("{}: {}\n    Takes {}.\n    {}\n", option.key, default_of(option), option.type.expects,
                        meaning_of(option));
  }
  if (text.empty()) throw UnknownKey(format_text("no key starts with {}", prefix), prefix);
  return text;
}

std::string options_markdown() {
  constexpr std::string_view markup = "*|<";
  std::string text;
  std::optional<std::string_view> open_section;
  for (const Option& option : all_options()) {
    const std::string_view section = section_of(option.key);
    if (std::exchange(open_section, section) != section) {
      text += format_text("\n### {}\n\n| Key | Default | Takes | Meaning | Fixed |\n|---|---|---|---|---|\n",
                          section.empty() ? "Top level" : section);
    }
    text += format_text("| `{}` | {} | {} | {} | {} |\n", option.key,
                        option.required ? default_of(option) : "`" + escaped(default_of(option), "|", '\\') + "`",
                        escaped(option.type.expects, markup, '\\'), escaped(meaning_of(option), markup, '\\'),
                        option.affects == Affects::experiment ? "yes" : "");
  }
  return text;
}

std::string options_schema() {
  std::string properties;
  add_member(properties, 2, "extends",
             R"({"description": "A config to start from, relative to this file.", "type": ["string", "null"]})");
  std::map<std::string_view, std::string> sections;
  std::string dotted;  // as patterns, which editors take but do not offer
  for (const Option& option : all_options()) {
    const std::string_view section = section_of(option.key);
    if (section.empty()) {
      add_member(properties, 2, option.key, schema_of(option));
      continue;
    }
    const std::string name = option.key.substr(section.size() + 1);
    add_member(sections[section], 3, name, schema_of(option));
    add_member(dotted, 2, format_text("^{}[.]{}$", section, name),
               format_text(R"({{"$ref": "#/properties/{}/properties/{}"}})", section, name));
  }
  for (const auto& [section, members] : sections) {
    add_member(properties, 2, section,
               R"({"type": ["object", "null"], "additionalProperties": false, "properties": {)" + members + "}}");
  }
  std::string top;
  add_member(top, 1, "$schema", R"("http://json-schema.org/draft-07/schema#")");
  add_member(top, 1, "$comment", R"("The output of `trainer options --json-schema`.")");
  add_member(top, 1, "title", R"("A run config of trainer")");
  add_member(top, 1, "type", R"("object")");
  add_member(top, 1, "additionalProperties", "false");
  add_member(top, 1, "properties", "{" + properties + "}");
  add_member(top, 1, "patternProperties", "{" + dotted + "}");
  return "{" + top + "\n}\n";
}

}  // namespace trainer
