#include "families/json_config.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/sizes.h"

namespace trainer {

using nlohmann::json;

JsonConfig::JsonConfig(std::string_view text, std::string_view origin)
    : object_(new json, [](json* object) { delete object; }) {
  constexpr int max_depth = 64;
  try {
    // A pass that keeps nothing, since nlohmann's filtering parser takes quadratic time over what it keeps.
    *object_ = json::parse(text, [&](int depth, json::parse_event_t, json&) {
      if (depth > max_depth) throw InputError("{} is nested deeper than the limit of {} levels", origin, max_depth);
      return false;
    });
    *object_ = json::parse(text);
  } catch (const json::exception& error) {
    const std::string_view reason = error.what();
    throw InputError("{} is not valid JSON in UTF-8: {:.200}", origin, reason.substr(reason.find(' ') + 1));
  }
  if (!object_->is_object()) throw InputError("{} must hold a JSON object, not {}", origin, object_->type_name());
}

const json* JsonConfig::find(const std::string& key) const {
  const auto found = object_->find(key);
  return found == object_->end() || found->is_null() ? nullptr : &*found;
}

std::vector<std::string> JsonConfig::keys() const {
  std::vector<std::string> keys;
  for (const auto& item : object_->items()) keys.push_back(item.key());
  return keys;
}

bool JsonConfig::has(const std::string& key) const { return object_->contains(key); }

bool JsonConfig::is_on(const std::string& key) const {
  const json* value = find(key);
  return value != nullptr && *value != json(value->type());
}

bool JsonConfig::is_text(const std::string& key) const { return find(key) != nullptr && find(key)->is_string(); }

std::optional<bool> JsonConfig::flag(const std::string& key) const {
  const json* value = find(key);
  if (value == nullptr) return {};
  if (!value->is_boolean()) refuse(key, "but must be true or false");
  return value->get<bool>();
}

std::optional<int64_t> JsonConfig::integer(const std::string& key, int64_t least, int64_t most) const {
  const json* value = find(key);
  if (value == nullptr) return {};
  const double number = value->is_number() ? value->get<double>() : NAN;
  if (number != std::floor(number) || number < least || number > most) {
    refuse(key, format_text("but must be a whole number from {} to {}", least, format_count(most)));
  }
  return static_cast<int64_t>(number);
}

std::optional<double> JsonConfig::number(const std::string& key, double least, double most) const {
  const json* value = find(key);
  if (value == nullptr) return {};
  if (!value->is_number() || *value < least || *value > most) {
    refuse(key, format_text("but must be a number from {} to {}", least, most));
  }
  return value->get<double>();
}

std::optional<std::string> JsonConfig::text(const std::string& key) const {
  const json* value = find(key);
  if (value == nullptr) return {};
  if (!value->is_string()) refuse(key, "but must be a string");
  return value->get<std::string>();
}

std::optional<std::vector<std::string>> JsonConfig::texts(const std::string& key) const {
  const json* value = find(key);
  if (value == nullptr) return {};
  if (!value->is_array() || !std::ranges::all_of(*value, &json::is_string)) {
    refuse(key, "but must be a list of strings");
  }
  return value->get<std::vector<std::string>>();
}

std::optional<std::vector<double>> JsonConfig::numbers(const std::string& key, double least, double most) const {
  const json* value = find(key);
  if (value == nullptr) return {};
  const auto suits = [&](const json& item) { return item.is_number() && item >= least && item <= most; };
  if (!value->is_array() || !std::ranges::all_of(*value, suits))
    refuse(key, format_text("but must be a list of numbers from {} to {}", least, most));
  return value->get<std::vector<double>>();
}

std::optional<std::vector<int64_t>> JsonConfig::integers(const std::string& key) const {
  const json* value = find(key);
  if (value == nullptr) return {};
  const json list = value->is_array() ? *value : json::array({*value});
  if (!std::ranges::all_of(list, &json::is_number_integer)) refuse(key, "but must be a whole number or a list of them");
  return list.get<std::vector<int64_t>>();
}

JsonConfig JsonConfig::section(const std::string& key) const {
  JsonConfig nested;
  nested.prefix_ = prefix_ + key + ".";
  if (const json* value = find(key)) {
    if (!value->is_object()) refuse(key, "but must be an object");
    *nested.object_ = *value;
  }
  return nested;
}

JsonConfig JsonConfig::copy() const {
  JsonConfig same;
  same.prefix_ = prefix_;
  *same.object_ = *object_;
  return same;
}

void JsonConfig::refuse(const std::string& key, std::string_view complaint) const {
  constexpr size_t most_shown = 80;
  std::string shown = has(key) ? object_->at(key).dump(-1, ' ', true) : "missing";
  if (shown.size() > most_shown) shown = shown.substr(0, most_shown) + "...";
  throw SettingError(prefix_ + key, "is {}, {}", shown, complaint);
}

void JsonConfig::set(const std::string& key, const Value& value) {
  std::visit([&](const auto& held) { (*object_)[key] = held; }, value);
}

void JsonConfig::set(const std::string& key, const JsonConfig& section) { (*object_)[key] = *section.object_; }

void JsonConfig::erase(const std::string& key) { object_->erase(key); }

std::string JsonConfig::dump() const { return object_->dump(2, ' ', true, json::error_handler_t::replace) + "\n"; }

std::string JsonConfig::dump_compact() const { return object_->dump(-1, ' ', true, json::error_handler_t::replace); }

std::string read_config_text(const fs::path& file) { return read_text(file, int64_t{4} << 20); }

InputError locate(const SettingError& error, const fs::path& file, std::string_view text) {
  const size_t at = text.find(format_text("\"{}\"", error.key().substr(0, error.key().find('.'))));
  if (at == std::string_view::npos) return InputError("{}: {}", file.string(), error.what());
  return InputError("{}:{}: {}", file.string(), 1 + std::ranges::count(text.substr(0, at), '\n'), error.what());
}

}  // namespace trainer
