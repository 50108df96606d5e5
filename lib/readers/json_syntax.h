#pragma once

#include <string_view>

#include "readers/fields.h"

namespace trainer {

/// Parses JSON as Python writes it: NaN is null, and Infinity or a number too large to hold is text. The value lasts
/// until the next use of `parser`. Bad syntax is a RowError that starts with `subject` and names the cause.
JsonValue parse_json(simdjson::dom::parser& parser, std::string_view json, std::string_view subject = "is");

}  // namespace trainer
