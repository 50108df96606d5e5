#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"

namespace trainer {

/// A YAML value with its aliases expanded. Scalars stay text: the option that receives one decides what it means.
struct Yaml {
  enum class Kind { null, scalar, list, map };

  Kind kind = Kind::null;
  std::string text;  ///< of a scalar
  bool quoted = false;
  bool spelt = false;       ///< a null that is written as null or ~, rather than as nothing
  std::vector<Yaml> items;  ///< of a list, or the values of a map in their written order
  std::string key;          ///< under which the enclosing map holds this value
  int line = 0;             ///< of the key if there is one, counted from 1
};

/// The document in a file. Bad syntax, a second document, and sizes past the limits that docs/configuration.md states
/// are InputErrors. A map may hold a key twice.
Yaml read_yaml(const fs::path& file);

/// The same for text. Errors start with `source`.
Yaml parse_yaml(std::string text, const std::string& source);

/// A scalar that every YAML reader takes for exactly this text.
std::string yaml_scalar(std::string_view text);

/// A value on one line, in flow style.
std::string yaml_line(const Yaml& value);

}  // namespace trainer
