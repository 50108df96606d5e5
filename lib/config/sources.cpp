#include "config/sources.h"

#include <chrono>
#include <set>

#include "config/options.h"

namespace trainer {
namespace {

using namespace option_types;

constexpr auto row_keys = std::to_array<std::string_view>(
    {"format", "text_field", "prompt", "completion", "messages_field", "split_text", "append_eos", "packing"});
constexpr auto chat_keys = std::to_array<std::string_view>(
    {"chat", "system_template", "user_template", "assistant_template", "tool_template"});

std::vector<std::string> source_keys() {
  std::vector<std::string> keys{"files", "name", "weight", "chat_variables"};
  keys.insert(keys.end(), row_keys.begin(), row_keys.end());
  keys.insert(keys.end(), chat_keys.begin(), chat_keys.end());
  return keys;
}

const Type<RunConfig>& type_of(std::string_view setting) { return find_option(format_text("data.{}", setting))->type; }

void apply(RunConfig& config, const std::string& setting, const std::string& text) {
  type_of(setting).read(parse_yaml(text, setting), config);
}

DataSource read_source(const char* key, const Yaml& map, std::vector<std::string>& entries) {
  DataSource source{.first = std::ssize(entries)};
  const std::vector<std::string> known = source_keys();
  std::set<std::string> seen;
  for (const Yaml& item : map.items) {
    if (std::ranges::count(known, item.key) == 0) {
      throw SettingError(key, "has a source with the unknown key {}; did you mean {}?",
                         yaml_scalar(item.key.substr(0, 80)), nearest(item.key, known));
    }
    if (!seen.insert(item.key).second) throw SettingError(key, "has a source with {} twice; keep one", item.key);
    if (item.kind == Yaml::Kind::null && item.spelt) continue;
    const auto read = [&](const auto& type, auto& field) {
      if (item.kind != Yaml::Kind::null && type.read(item, field)) return;
      throw SettingError(key, "has a source whose {} is {}; it must be {}", item.key,
                         item.kind == Yaml::Kind::null ? "blank" : yaml_line(item).substr(0, 80), type.expects);
    };
    if (item.key == "files") {
      std::vector<std::string> files;
      read(texts(), files);
      entries.insert(entries.end(), files.begin(), files.end());
      source.count = std::ssize(files);
    } else if (item.key == "name") {
      read(text(), source.name);
    } else if (item.key == "weight") {
      read(positive(), source.weight.emplace());
    } else {
      RunConfig scratch;
      read(type_of(item.key), scratch);
      source.settings[item.key] = type_of(item.key).write(scratch);
    }
  }
  if (source.count == 0) throw SettingError(key, "has a source with no files; write {{files: PATH, ...}}");
  return source;
}

bool read_sources(const char* key, const Yaml& value, std::vector<std::string>& entries,
                  std::vector<DataSource>& maps) {
  const auto add = [&](const Yaml& item) {
    if (item.kind != Yaml::Kind::map) return text().read(item, entries.emplace_back());
    const DataSource source = read_source(key, item, entries);
    if (!source.name.empty() && std::ranges::count(maps, source.name, &DataSource::name) > 0) {
      throw SettingError(key, "has two sources named {}; rename one", source.name);
    }
    maps.push_back(source);
    return true;
  };
  entries.clear();
  maps.clear();
  return value.kind == Yaml::Kind::list ? std::ranges::all_of(value.items, add) : add(value);
}

std::string write_sources(const std::vector<std::string>& entries, const std::vector<DataSource>& maps) {
  std::string items;
  auto map = maps.begin();
  for (int64_t i = 0; i < std::ssize(entries);) {
    if (i > 0) items += ", ";
    if (map == maps.end() || map->first != i) {
      items += yaml_scalar(entries[i++]);
      continue;
    }
    items += "{files: " + texts().write({entries.begin() + i, entries.begin() + i + map->count});
    if (!map->name.empty()) items += ", name: " + yaml_scalar(map->name);
    if (map->weight) items += ", weight: " + spell_number(*map->weight);
    for (const auto& [setting, value] : map->settings) items += format_text(", {}: {}", setting, value);
    items += '}';
    i += (map++)->count;
  }
  return "[" + items + "]";
}

/// A map, or a list of paths and maps.
std::string sources_schema() {
  std::string members = format_text(R"("files": {{"anyOf": [{}]}}, "name": {}, "weight": {{"anyOf": [{}]}})",
                                    texts().schema, text().schema, positive().schema);
  const std::vector<std::string> keys = source_keys();
  for (const std::string& key : std::span(keys).subspan(3)) {
    members += format_text(R"(, "{0}": {{"$ref": "#/properties/data/properties/{0}"}})", key);
  }
  const std::string map = format_text(
      R"({{"type": "object", "required": ["files"], "additionalProperties": false, "properties": {{{}}}}})", members);
  return format_text(R"({0}, {{"type": "array", "items": {{"anyOf": [{1}, {0}]}}}})", map, text().schema);
}

std::string json_string(std::string_view text) {
  std::string json = "\"";
  for (const char c : text) {
    const bool is_plain = c != '"' && c != '\\' && static_cast<unsigned char>(c) >= ' ' && c != '\x7f';
    json += is_plain ? std::string(1, c) : format_text("\\u{:04x}", static_cast<int>(c));
  }
  return json + '"';
}

/// The result is YAML too, and means the same.
std::string as_json(const Yaml& value) {
  if (value.kind == Yaml::Kind::null) return "null";
  if (value.kind == Yaml::Kind::scalar) {
    std::string word = lower_case(value.text);
    const std::optional<double> number = parse_number(word);
    if (value.quoted || (!number && word != "true" && word != "false")) return json_string(value.text);
    if (!number) return word;
    if (word.find_first_of(".e") == std::string::npos) return format_text("{:.0f}", *number);
    const std::string spelt = spell_number(*number);
    return spelt.find('.') == std::string::npos ? spelt + ".0" : spelt;
  }
  const bool is_map = value.kind == Yaml::Kind::map;
  std::string items;
  for (const Yaml& item : value.items) {
    items += (items.empty() ? "" : ", ") + (is_map ? json_string(item.key) + ": " : "") + as_json(item);
  }
  return is_map ? "{" + items + "}" : "[" + items + "]";
}

}  // namespace

namespace option_types {

Type<DataConfig> training_files() {
  return {"text, or a list of texts and of maps with files", text().schema + ", " + sources_schema(),
          [](const Yaml& value, DataConfig& data) {
            return read_sources("data.train", value, data.train, data.train_sources);
          },
          [](const DataConfig& data) { return write_sources(data.train, data.train_sources); }, Absence::allowed};
}

Type<DataConfig> validation() {
  constexpr const char* key = "data.validation";
  const auto read = [](const Yaml& value, DataConfig& data) {
    if (parse_number(value.text) || value.text.ends_with('%')) return fraction().read(value, data.validation_fraction);
    if (!read_sources(key, value, data.validation, data.validation_sources)) return false;
    if (std::ranges::none_of(data.validation_sources, [](const DataSource& s) { return s.weight.has_value(); })) {
      return true;
    }
    throw SettingError(key, "has a source with a weight, but every validation row counts once; remove it");
  };
  const auto write = [](const DataConfig& data) -> std::string {
    if (data.validation_fraction > 0) return spell_number(data.validation_fraction);
    return data.validation.empty() ? "null" : write_sources(data.validation, data.validation_sources);
  };
  return {"files as for data.train, or a fraction below 1 such as 0.05",
          R"({"type": ["string", "boolean"], "minLength": 1}, )" + sources_schema() + ", " + fraction().schema, read,
          write, Absence::allowed};
}

Type<std::string> variables() {
  const auto read = [](const Yaml& value, std::string& json) {
    json = as_json(value);
    return value.kind == Yaml::Kind::map;
  };
  return {"a map of names to values", R"({"type": "object"})", read, [](const std::string& json) { return json; }};
}

Type<int64_t> date() {
  using namespace std::chrono;
  const auto parse = [](std::string_view text) -> std::optional<int64_t> {
    if (text.size() != 10 || text[4] != '-' || text[7] != '-') return std::nullopt;
    const auto part = [&](size_t at, size_t size) {
      return static_cast<unsigned>(std::min<uint64_t>(parse_whole(text.substr(at, size)).value_or(0), 9999));
    };
    const year_month_day given{year(static_cast<int>(part(0, 4))), month(part(5, 2)), day(part(8, 2))};
    if (!given.ok() || given.year() < year(1970)) return std::nullopt;
    return sys_days(given).time_since_epoch().count();
  };
  const auto write = [](int64_t count) {
    const year_month_day given{sys_days(days(count))};
    return format_text("\"{}-{:02}-{:02}\"", static_cast<int>(given.year()), static_cast<unsigned>(given.month()),
                       static_cast<unsigned>(given.day()));
  };
  return scalar<int64_t>("a date such as 2025-01-31",
                         R"({"type": "string", "pattern": "^[0-9]{4}-[0-9]{2}-[0-9]{2}$"})", parse, write);
}

Type<std::string> chat_template() {
  const std::vector<std::string> words{"auto", "chatml", "llama3"};
  const auto read = [words](const Yaml& value, std::string& field) {
    return word(words).read(value, field) || (text().read(value, field) && lower_case(field).ends_with(".jinja"));
  };
  return {"auto, chatml, llama3, or a .jinja file",
          words_schema(words) + R"(, {"type": "string", "pattern": "[.][jJ][iI][nN][jJ][aA]$"})", read, text().write};
}

}  // namespace option_types

void share_chat_settings(DataConfig& data) {
  RunConfig config{.data = data};
  const auto share = [&](const char* key, const DataSource& source) {
    for (const auto& [setting, value] : source.settings) {
      if (std::ranges::count(chat_keys, setting) == 0) continue;
      const std::string before = type_of(setting).write(config);
      if (before != "null" && before != value) {
        throw SettingError(key, "has a source whose {} is {}, but it is {} elsewhere; a model has one chat template",
                           setting, value, before);
      }
      apply(config, setting, value);
    }
  };
  for (const DataSource& source : data.train_sources) share("data.train", source);
  for (const DataSource& source : data.validation_sources) share("data.validation", source);
  data = config.data;
}

std::vector<DataSource> all_sources(const std::vector<std::string>& entries, const std::vector<DataSource>& maps) {
  const bool is_weighted = std::ranges::any_of(maps, [](const DataSource& map) { return map.weight.has_value(); });
  std::vector<DataSource> sources;
  auto map = maps.begin();
  for (int64_t i = 0; i < std::ssize(entries); i += sources.back().count) {
    const int64_t paths = (map == maps.end() ? std::ssize(entries) : map->first) - i;
    DataSource& source = sources.emplace_back(paths == 0 ? *map++ : DataSource{i, is_weighted ? 1 : paths});
    if (is_weighted && !source.weight) source.weight = 1;
    if (source.name.empty()) source.name = entries[i];
    if (std::ranges::count(sources, source.name, &DataSource::name) > 1) {
      source.name += format_text("-{}", sources.size());
    }
  }
  return sources;
}

DataConfig source_config(const DataConfig& data, const DataSource& source) {
  const auto sets = [&](std::string_view setting) { return source.settings.contains(std::string(setting)); };
  RunConfig config{.data = data};
  const bool holds_conversations = sets("messages_field") || std::ranges::any_of(chat_keys, sets);
  if (holds_conversations || sets("text_field")) {
    config.data.prompt.reset();
    config.data.completion.reset();
    config.data.text_field = DataConfig{}.text_field;
  }
  config.data.is_text_only = sets("text_field") && !holds_conversations;
  for (const auto& [setting, value] : source.settings) apply(config, setting, value);
  return config.data;
}

}  // namespace trainer
