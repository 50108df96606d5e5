#pragma once

#include <memory>

#include "examples/example.h"
#include "readers/fields.h"

namespace trainer {

/// One way in which records hold examples. The members are those of ExampleReader.
class RowLayout {
 public:
  virtual ~RowLayout() = default;
  virtual WantedFields wanted() const = 0;
  virtual std::string closing() const = 0;
  virtual Example read(JsonValue row) = 0;
};

std::unique_ptr<RowLayout> conversation_layout(const DataConfig& config);

/// The items of a list, which may be written as JSON inside a string, as it is in a CSV cell. They last until the next
/// use of `spare`.
simdjson::dom::array list_in(JsonValue value, const RowField& field, simdjson::dom::parser& spare);

/// 1 or true, against 0 or false, also as text. Anything else is a RowError.
bool flag_in(JsonValue value, const RowField& field);

}  // namespace trainer
