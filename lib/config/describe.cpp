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

}  // namespace

std::map<std::string, std::string> flatten(const RunConfig& config) {
  std::map<std::string, std::string> values;
  for (const Option& option : all_options()) {
    if (option.condition.holds(config)) values[option.key] = option.type.write(config);
  }
  return values;
}

std::string to_yaml(const RunConfig& config) {
  auto values = flatten(config);
  values["output"] = escaped(values["output"], "{}");  // it is filled in already
  std::string text;
  std::string_view open_section;
  for (const Option& option : all_options()) {
    if (!values.contains(option.key)) continue;
    const std::string_view section = section_of(option.key);
    if (std::exchange(open_section, section) != section) text += std::format("\n{}:\n", section);
    const std::string name = section.empty() ? option.key : "  " + option.key.substr(section.size() + 1);
    text += std::format("{}: {}\n", name, values[option.key]);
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
    if (before != now && !left_open) lines.push_back(std::format("{} was {} and is now {}", option.key, before, now));
  }
  const auto compare_presence = [&](const std::string& section, bool before, bool now) {
    if (before != now) lines.push_back(section + (now ? " was absent and is now set" : " was set and is now absent"));
  };
  compare_presence("lora", recorded.lora.has_value(), current.lora.has_value());
  compare_presence("privacy", recorded.privacy.has_value(), current.privacy.has_value());
  return lines;
}

std::string options_help(std::string_view prefix) {
  std::string text;
  for (const Option& option : all_options()) {
    if (!option.key.starts_with(prefix)) continue;
    text += std::format("{}: {}\n    Takes {}.\n    {}\n", option.key, default_of(option), option.type.expects,
                        meaning_of(option));
  }
  if (text.empty()) throw InputError("no key starts with {}; {}", prefix, suggest_key(prefix));
  return text;
}

std::string options_markdown() {
  constexpr std::string_view markup = "*|<";
  std::string text;
  std::optional<std::string_view> open_section;
  for (const Option& option : all_options()) {
    const std::string_view section = section_of(option.key);
    if (std::exchange(open_section, section) != section) {
      text += std::format("\n### {}\n\n| Key | Default | Takes | Meaning | Fixed |\n|---|---|---|---|---|\n",
                          section.empty() ? "Top level" : section);
    }
    text += std::format("| `{}` | {} | {} | {} | {} |\n", option.key,
                        option.required ? default_of(option) : "`" + escaped(default_of(option), "|", '\\') + "`",
                        escaped(option.type.expects, markup, '\\'), escaped(meaning_of(option), markup, '\\'),
                        option.affects == Affects::experiment ? "yes" : "");
  }
  return text;
}

}  // namespace trainer
