#pragma once

#include <simdjson.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace trainer {

using JsonValue = simdjson::dom::element;

/// What is wrong with a row, worded to follow "a.jsonl:7: row 5". Whoever knows the row puts that in front.
class RowError : public InputError {
 public:
  using InputError::InputError;
};

/// A field of a row: "text", or a nested one such as "instances.0.output" or "instances[0].output".
/// A name that is not there as written matches in any letter case.
class RowField {
 public:
  explicit RowField(std::string name);

  const std::string& name() const { return name_; }

  /// The top-level fields that `find` may look at.
  std::vector<std::string> roots() const { return {name_, steps_.front()}; }

  /// Null if the way to it leads through a null.
  std::optional<JsonValue> find(JsonValue row) const;

  /// For a row in which it is not found: "has no field ...", with a list of those present.
  std::string absence(JsonValue row) const;

  /// A missing field is a RowError with its `absence` and `remedy`.
  JsonValue get(JsonValue row, std::string_view remedy) const;

 private:
  /// Goes as deep as it can, and returns the number of steps taken.
  size_t descend(JsonValue& value) const;

  std::string name_;
  std::vector<std::string> steps_;
};

/// "a list", "a number" and so on.
std::string_view kind_of(JsonValue value);

/// Whether it holds more than null, white space or an empty list.
bool is_filled(JsonValue value);

/// The items of a list, which may be written as JSON inside a string, as it is in a CSV cell. They last until the next
/// use of `spare`.
simdjson::dom::array list_in(JsonValue value, const RowField& field, simdjson::dom::parser& spare);

/// 1 or true, against 0 or false, also as text. Anything else is a RowError.
bool flag_in(JsonValue value, const RowField& field);

/// Text with fields in braces; {{ and }} stand for braces.
class Template {
 public:
  /// `key` is the setting that holds `source`, and is blamed for its faults.
  Template(std::string key, std::string_view source);

  const std::string& key() const { return key_; }
  const std::vector<RowField>& fields() const { return fields_; }

  /// The text before each field, and after the last.
  const std::vector<std::string>& literals() const { return literals_; }

  /// A string goes in as it is, a null or absent field as nothing, and any other value as JSON.
  std::string fill(JsonValue row) const;

  /// Whether no field is absent.
  bool is_filled_by(JsonValue row) const;

 private:
  std::string key_;
  std::vector<std::string> literals_;
  std::vector<RowField> fields_;
};

}  // namespace trainer
