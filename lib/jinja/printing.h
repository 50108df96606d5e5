#pragma once

#include <optional>
#include "jinja/value.h"

/// Values as text, the way Python writes them.
namespace trainer::jinja {

/// `str(value)`
void print(Text& out, const Value& value);
Value to_string(Heap& heap, const Value& value);

Value join(Heap& heap, std::span<const Value> items, const Value& separator);

/// The arguments of `json.dumps`.
struct JsonStyle {
  bool ascii = false, sorted = false;
  std::optional<std::string_view> indent;
  std::string_view comma = ", ", colon = ": ";
};

Value to_json(Heap& heap, const Value& value, const JsonStyle& style);

/// With HTML's special characters replaced, unless it is markup already.
Value escaped(Heap& heap, const Value& value);

/// `pattern % values`, for %s and %d.
Value percent_format(Heap& heap, const Value& pattern, std::span<const Value> values);

/// `pattern.format(...)`, for {}, {0} and {name}. Names and their values alternate in `named`.
Value brace_format(Heap& heap, const Value& pattern, std::span<const Value> values, std::span<const Value> named);

}  // namespace trainer::jinja
