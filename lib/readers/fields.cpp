#include "readers/fields.h"

#include <charconv>

#include "readers/characters.h"
#include "readers/json_syntax.h"

namespace trainer {
namespace {

std::optional<JsonValue> member(JsonValue parent, std::string_view name) {
  JsonValue value;
  if (simdjson::dom::object object; parent.get(object) == simdjson::SUCCESS) {
    if (object.at_key(name).get(value) == simdjson::SUCCESS) return value;
    for (const auto field : object) {
      if (same_name(field.key, name)) return field.value;
    }
    return std::nullopt;
  }
  size_t index = 0;
  const auto [end, error] = std::from_chars(name.begin(), name.end(), index);
  if (error != std::errc{} || end != name.end() || parent.at(index).get(value) != simdjson::SUCCESS)
    return std::nullopt;
  return value;
}

std::string contents_of(JsonValue value) {
  if (value.is_array()) return format_text("is a list of {}", simdjson::dom::array(value).size());
  if (!value.is_object()) return format_text("is {}", kind_of(value));
  constexpr size_t most_listed = 30;
  std::vector<std::string> names;
  for (const auto field : simdjson::dom::object(value)) {
    names.push_back(names.size() < most_listed ? excerpt(field.key) : "more");
    if (names.size() > most_listed) break;
  }
  return names.empty() ? "is empty" : "has " + list_of(names, "and");
}

}  // namespace

RowField::RowField(std::string name) : name_(std::move(name)), steps_(1) {
  for (const char c : name_) {
    if (c == '.' || c == '[') {
      steps_.emplace_back();
    } else if (c != ']') {
      steps_.back() += c;
    }
  }
}

size_t RowField::descend(JsonValue& value) const {
  if (const auto whole = steps_.size() > 1 ? member(value, name_) : std::nullopt) {
    value = *whole;
    return steps_.size();
  }
  for (size_t taken = 0; taken < steps_.size() && !value.is_null(); ++taken) {
    const auto next = member(value, steps_[taken]);
    if (!next) return taken;
    value = *next;
  }
  return steps_.size();
}

std::optional<JsonValue> RowField::find(JsonValue row) const {
  return descend(row) == steps_.size() ? std::optional(row) : std::nullopt;
}

std::string RowField::absence(JsonValue row) const {
  const size_t taken = descend(row);
  return format_text("has no field \"{}\": {} {}", name_, taken == 0 ? "it" : excerpt(steps_[taken - 1]),
                     contents_of(row));
}

JsonValue RowField::get(JsonValue row, std::string_view remedy) const {
  if (const auto value = find(row)) return *value;
  throw RowError("{}; {}", absence(row), remedy);
}

std::string_view kind_of(JsonValue value) {
  if (value.is_object()) return "an object";
  if (value.is_array()) return "a list";
  if (value.is_string()) return "text";
  if (value.is_null()) return "null";
  return value.is_bool() ? "true or false" : "a number";
}

bool is_filled(JsonValue value) {
  if (value.is_array()) return simdjson::dom::array(value).size() > 0;
  if (!value.is_string()) return !value.is_null();
  return !is_blank(std::string_view(value)) && std::string_view(value) != "[]";
}

simdjson::dom::array list_in(JsonValue value, const RowField& field, simdjson::dom::parser& spare) {
  if (value.is_null() || (value.is_string() && trimmed(std::string_view(value)).empty()))
    return parse_json(spare, "[]");
  if (value.is_string()) {
    value = parse_json(spare, std::string_view(value), format_text("has text in \"{}\" that is", field.name()));
  }
  if (!value.is_array()) throw RowError("has {} in \"{}\", which must be a list", kind_of(value), field.name());
  return value;
}

bool flag_in(JsonValue value, const RowField& field) {
  if (double number = 0; value.get(number) == simdjson::SUCCESS && (number == 0 || number == 1)) return number == 1;
  const std::string text = value.is_string() ? std::string(std::string_view(value)) : simdjson::minify(value);
  if (text == "1" || same_name(text, "true")) return true;
  if (text == "0" || same_name(text, "false")) return false;
  throw RowError("has {} in \"{}\", where only 0 and 1, or false and true, are understood", excerpt(text),
                 field.name());
}

Template::Template(std::string key, std::string_view source) : key_(std::move(key)), literals_(1) {
  for (size_t at = 0; at < source.size(); ++at) {
    const std::string_view rest = source.substr(at);
    const bool doubled = rest.starts_with("{{") || rest.starts_with("}}");
    if (doubled || (rest[0] != '{' && rest[0] != '}')) {
      literals_.back() += rest[0];
      at += doubled ? 1 : 0;
      continue;
    }
    const size_t end = rest.find_first_of("{}\"\n", 1);
    if (rest[0] == '}' || end == std::string_view::npos || end == 1 || rest[end] != '}') {
      throw SettingError(key_, "has a brace that encloses no field, at {}; write {{name}}, or double the brace",
                         excerpt(rest));
    }
    fields_.emplace_back(std::string(trimmed(rest.substr(1, end - 1))));
    literals_.emplace_back();
    at += end;
  }
}

std::string Template::fill(JsonValue row) const {
  std::string text = literals_[0];
  for (size_t i = 0; i < fields_.size(); ++i) {
    const std::optional<JsonValue> value = fields_[i].find(row);
    if (value && value->is_string()) {
      text += std::string_view(*value);
    } else if (value && !value->is_null()) {
      text += simdjson::minify(*value);
    }
    text += literals_[i + 1];
  }
  return text;
}

bool Template::is_filled_by(JsonValue row) const {
  return std::ranges::all_of(fields_, [&](const RowField& field) { return field.find(row).has_value(); });
}

}  // namespace trainer
