#include "importers/translation.h"

#include <fnmatch.h>

#include <sstream>

#include "base/log.h"
#include "config/describe.h"
#include "config/load.h"
#include "config/options.h"

namespace trainer {
namespace {

constexpr size_t most_settings = 10'000;
constexpr size_t longest_name = 512;

/// Text that cannot end a comment.
std::string on_one_line(const std::string& text) { return yaml_line({.kind = Yaml::Kind::scalar, .text = text}); }

bool is_secret(const std::string& name, const Yaml& value) {
  if (name.starts_with("special_tokens.")) return false;
  // A value may hold settings of its own, as JSON or as NAME=VALUE.
  std::string text = lower_case(name + "=" + yaml_line(value));
  std::erase_if(text, [](char c) { return c == '"' || c == '\'' || c == '\\' || c == ' '; });
  std::ranges::replace(text, ':', '=');
  return std::ranges::any_of(words_of("token key key_id secret password passwd pass auth authorization credentials"),
                             [&](const std::string& ending) { return text.find(ending + "=") != std::string::npos; });
}

/// As Python's YAML and Transformers' flags spell it.
std::optional<bool> truth_of(const std::string& text) {
  const std::string word = lower_case(text);
  if (std::ranges::count(words_of("true t yes y on 1"), word) > 0) return true;
  if (std::ranges::count(words_of("false f no n off 0"), word) > 0) return false;
  return std::nullopt;
}

bool is_bare_flag(const Yaml& value) { return value.kind == Yaml::Kind::scalar && value.text.empty() && !value.quoted; }

bool means_the_same(const Yaml& value, const std::string& word) {
  if (value.kind != Yaml::Kind::scalar) return false;
  if (word == "true" || word == "false") return (is_bare_flag(value) ? true : truth_of(value.text)) == truth_of(word);
  return lower_case(value.text) == word || (parse_number(word) && parse_number(word) == parse_number(value.text));
}

}  // namespace

std::vector<std::string> words_of(std::string_view text) {
  std::istringstream stream{std::string(text)};
  std::vector<std::string> words;
  for (std::string word; stream >> word;) words.push_back(word);
  return words;
}

void Translation::add(const std::string& name, const std::string& written, const Yaml& value,
                      const std::string& origin) {
  if (settings_.size() == most_settings || name.size() > longest_name) {
    throw InputError("{}: past the limit of {} settings, or of {} characters in a name", origin, most_settings,
                     longest_name);
  }
  const size_t index = settings_.size();
  settings_.push_back({.name = name, .written = on_one_line(written), .origin = origin, .value = value});
  const auto set_aside = [&](size_t setting, const std::string& reason) {
    judge(setting, Verdict::not_needed, reason);
    settings_[setting].counts = false;
  };
  if (const auto earlier = latest_.find(name); earlier != latest_.end()) {
    set_aside(earlier->second, "overridden by a later one");
    if (yaml_line(settings_[earlier->second].value) != yaml_line(value)) {
      log::warning("{}: {} is given again, and overrides that of {}", origin, settings_[index].written,
                   settings_[earlier->second].origin);
    }
  }
  latest_[name] = index;
  if (value.kind == Yaml::Kind::null || (value.kind != Yaml::Kind::scalar && value.items.empty())) {
    set_aside(index, "it is empty");
  } else if (!name.starts_with("--") && lower_case(value.text) == "auto") {
    set_aside(index, "it takes the value of a flag; where there is none, the default here applies");
  }
}

void Translation::add_all(const Yaml& map, const std::string& source, const std::string& prefix) {
  for (const Yaml& item : map.items) {
    const std::string origin = format_text("{}:{}", source, item.line);
    if (item.key.find("//") != std::string::npos || item.key.find("/*") != std::string::npos) {
      throw InputError("{}: JSON has no comments; remove this one, or start it with #", origin);
    }
    const std::string written = prefix + item.key;
    std::string name = written;
    std::replace(name.begin() + (name.starts_with("--") ? 2 : 0), name.end(), '-', '_');
    if (item.kind == Yaml::Kind::map && !item.items.empty() && name.size() <= longest_name) {
      add_all(item, source, written + ".");
    } else {
      add(name, written, item, origin);
    }
  }
}

const Yaml* Translation::find(std::string_view name) const {
  const auto found = latest_.find(name);
  if (name.empty() || found == latest_.end() || !settings_[found->second].counts) return nullptr;
  return &settings_[found->second].value;
}

std::vector<size_t> Translation::matching(std::string_view names) const {
  std::vector<size_t> found;
  for (const std::string& glob : words_of(names)) {
    for (size_t i = 0; i < settings_.size(); ++i) {
      if (settings_[i].counts && fnmatch(glob.c_str(), settings_[i].name.c_str(), 0) == 0) found.push_back(i);
    }
  }
  return found;
}

std::string Translation::first_of(std::string_view names) {
  const std::vector<size_t> found = matching(names);
  for (size_t i = 1; i < found.size(); ++i) {
    judge(found[i], Verdict::not_needed, "overridden by " + settings_[found[0]].written);
  }
  return found.empty() ? "" : settings_[found[0]].name;
}

bool Translation::has_auto(std::string_view names) const {
  return std::ranges::any_of(words_of(names), [&](const std::string& glob) {
    return std::ranges::any_of(settings_, [&](const Setting& setting) {
      return lower_case(setting.value.text) == "auto" && fnmatch(glob.c_str(), setting.name.c_str(), 0) == 0;
    });
  });
}

void Translation::refuse(std::string_view name, std::string_view expected) const {
  const Setting& setting = settings_[latest_.find(name)->second];
  const std::string found = is_bare_flag(setting.value) ? "has no value" : "is " + yaml_line(setting.value);
  throw InputError("{}: {} {}; it must be {}", setting.origin, setting.written, found.substr(0, 80), expected);
}

std::string Translation::text(std::string_view name) const {
  const Yaml* value = find(name);
  if (value != nullptr && value->kind != Yaml::Kind::scalar) refuse(name, "one value");
  return value == nullptr ? "" : value->text;
}

std::string Translation::word(std::string_view name, const char* otherwise) const {
  return find(name) == nullptr ? otherwise : lower_case(text(name));
}

std::optional<double> Translation::number(std::string_view name) const {
  const std::optional<double> value = parse_number(text(name));
  if (find(name) != nullptr && !value) refuse(name, "a number");
  return value;
}

std::optional<int64_t> Translation::count(std::string_view name) const {
  const Yaml* value = find(name);
  if (value == nullptr) return std::nullopt;
  const auto type = option_types::whole(1, 1 << 24);
  int64_t result = 0;
  if (!type.read(*value, result)) refuse(name, type.expects);
  return result;
}

std::optional<bool> Translation::is_on(std::string_view name) const {
  const Yaml* value = find(name);
  if (value == nullptr) return std::nullopt;
  const std::optional<bool> truth = is_bare_flag(*value) ? true : truth_of(value->text);
  if (!truth) refuse(name, "true or false");
  return truth;
}

void Translation::set(const std::string& key, const Yaml& value, std::string_view names, const std::string& remark) {
  ensure(find_option(key) != nullptr, "an importer sets only keys that exist");
  const Option& option = *find_option(key);
  Line line{.sources = matching(names), .remark = remark};
  RunConfig scratch{.lora = LoraConfig{}, .preference = PreferenceConfig{}};
  if (!option.type.read(value, scratch)) {
    ensure(!line.sources.empty(), "a tool's default is a value of its key");
    const Setting& source = settings_[line.sources.front()];
    throw InputError("{}: {} would make {} {}, but that must be {}", source.origin, cited(line.sources), key,
                     yaml_line(value).substr(0, 80), option.type.expects);
  }
  line.value = option.type.write(scratch);
  if (line.sources.empty()) line.remark = format_text("{}'s default{}{}", tool, remark.empty() ? "" : "; ", remark);

  const bool is_length = key == "train.steps" || key == "train.epochs";
  const auto rival = lines_.find(!is_length ? key : lines_.contains("train.steps") ? "train.steps" : "train.epochs");
  if (rival != lines_.end()) {
    const Line& old = rival->second;
    if (line.sources.empty() && !old.sources.empty()) return;
    if (rival->first == key && old.value == line.value) {
      line.sources.insert(line.sources.begin(), old.sources.begin(), old.sources.end());
    } else {
      for (const size_t source : old.sources)
        judge(source, Verdict::not_needed, "overridden by " + cited(line.sources));
    }
    lines_.erase(rival);
  }
  lines_[key] = std::move(line);
}

void Translation::set(const std::string& key, const std::string& value, std::string_view names,
                      const std::string& remark) {
  set(key, Yaml{.kind = Yaml::Kind::scalar, .text = value}, names, remark);
}

void Translation::copy(const std::string& key, std::string_view names, const std::string& otherwise) {
  if (const std::string name = first_of(names); !name.empty()) {
    set(key, *find(name), name);
  } else if (!otherwise.empty()) {
    set(key, otherwise, "");
  }
}

void Translation::copy_map(const std::string& key, const std::string& name) {
  Yaml map{.kind = Yaml::Kind::map};
  unsupported(name + ".*.*", format_text("a map within it is not imported; add it to {}", key));
  for (const size_t index : matching(name + ".*")) {
    const Setting& setting = settings_[index];
    if (setting.verdict != Verdict::open) continue;
    map.items.push_back(setting.value);
    map.items.back().key = setting.name.substr(setting.name.rfind('.') + 1);
  }
  if (!map.items.empty()) set(key, map, name + ".*");
}

RunConfig Translation::config() const {
  std::string text;
  for (const auto& [key, line] : lines_) text += format_text("{}: {}\n", key, line.value);
  return parse_config(text, "the imported config");
}

void Translation::judge(size_t setting, Verdict verdict, const std::string& reason) {
  if (settings_[setting].verdict != Verdict::open) return;
  settings_[setting].verdict = verdict;
  settings_[setting].reason = reason;
}

void Translation::not_needed(std::string_view names, const std::string& reason) {
  for (const size_t setting : matching(names)) judge(setting, Verdict::not_needed, reason);
}

void Translation::unsupported(std::string_view names, const std::string& reason) {
  for (const size_t setting : matching(names)) judge(setting, Verdict::unsupported, reason);
}

void Translation::only(std::string_view names, std::string_view values, const std::string& reason) {
  for (const size_t setting : matching(names)) {
    const auto is_given = [&](const std::string& word) { return means_the_same(settings_[setting].value, word); };
    const bool agrees = std::ranges::any_of(words_of(values), is_given);
    judge(setting, agrees ? Verdict::not_needed : Verdict::unsupported, agrees ? "it is so here already" : reason);
  }
}

void Translation::judge(const Verdicts& row) {
  row.values == nullptr ? not_needed(row.names, row.reason) : only(row.names, row.values, row.reason);
}

void Translation::unsupported_default(const std::string& name, const std::string& value, const std::string& reason) {
  if (find(name) != nullptr) return;
  settings_.push_back({.name = name,
                       .written = name,
                       .value = {.kind = Yaml::Kind::scalar, .text = value},
                       .counts = false,
                       .verdict = Verdict::unsupported,
                       .reason = format_text("{}'s default, but {}", tool, reason)});
}

std::string Translation::cited(const std::vector<size_t>& sources) const {
  std::string text;
  for (const size_t source : sources) text += (text.empty() ? "" : ", ") + settings_[source].written;
  return text;
}

void Translation::drop_keys_without_effect() {
  const RunConfig whole = config();
  std::erase_if(lines_, [&](const auto& entry) {
    const Condition& condition = find_option(entry.first)->condition;
    if (condition.holds(whole)) return false;
    const std::string reason = format_text("{} has an effect only with {}", entry.first, condition.text);
    for (const size_t source : entry.second.sources) judge(source, Verdict::not_needed, reason);
    return true;
  });
}

std::string Translation::listed(Verdict verdict) const {
  std::vector<bool> translated(settings_.size());
  for (const auto& [key, line] : lines_) {
    for (const size_t source : line.sources) translated[source] = true;
  }
  std::string text;
  for (size_t i = 0; i < settings_.size(); ++i) {
    const Setting& setting = settings_[i];
    const bool is_open = setting.verdict == Verdict::open;
    if (translated[i] && setting.verdict != Verdict::unsupported) continue;
    if ((is_open ? Verdict::unsupported : setting.verdict) != verdict) continue;
    const std::string value = is_secret(setting.name, setting.value)   ? "(hidden)"
                              : setting.value.kind == Yaml::Kind::null ? "null"
                                                                       : yaml_line(setting.value);
    text += format_text("#   {}{}: {}\n", setting.written, is_bare_flag(setting.value) ? "" : " = " + value,
                        is_open ? "this setting is unknown" : setting.reason);
  }
  return text;
}

std::string Translation::finish() {
  drop_keys_without_effect();
  if (std::ranges::all_of(settings_, [](const Setting& setting) { return setting.verdict == Verdict::open; }) &&
      std::ranges::all_of(lines_, [](const auto& entry) { return entry.second.sources.empty(); })) {
    throw InputError(
        "found no setting of axolotl, DeepSpeed, GPT-NeoX or run_clm.py; give their files, or the flags after --");
  }
  std::string text;
  for (const auto& [key, hint] : required_) {
    if (lines_.contains(key)) continue;
    if (text.empty()) text = "# Required, and not in the source. Fill these in:\n";
    text += format_text("# {}: {}\n", key, hint);
    log::warning("{} is not in the source; fill it in at the top of the config", key);
  }
  std::map<std::string, std::string> values;
  for (const auto& [key, line] : lines_) {
    const char* separator = line.sources.empty() || line.remark.empty() ? "" : "; ";
    values[key] = format_text("{}  # {}{}{}", line.value, cited(line.sources), separator, line.remark);
  }
  text += to_yaml(values);
  if (const std::string lines = listed(Verdict::unsupported); !lines.empty()) {
    text += "\n# Unsupported, so this run differs from the original:\n" + lines;
    const int64_t count = std::ranges::count(lines, '\n');
    log::warning("{} unsupported; the config lists {}",
                 count == 1 ? "one setting is" : format_text("{} settings are", count), count == 1 ? "it" : "them");
  }
  if (const std::string lines = listed(Verdict::not_needed); !lines.empty()) text += "\n# Not needed here:\n" + lines;
  return text;
}

}  // namespace trainer
