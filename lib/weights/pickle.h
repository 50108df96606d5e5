#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "weights/byte_cursor.h"

namespace trainer {

/// A value of a Python pickle. Imports and calls are recorded, never carried out. Values may refer to themselves.
struct PickleValue {
  enum class Kind : uint8_t {
    none,
    integer,     ///< also a bool
    text,        ///< also bytes
    opaque,      ///< a float, or an integer beyond 64 bits, with its bytes in `text`
    sequence,    ///< a list or a tuple of `items`
    dictionary,  ///< `items` holds keys and values in turn
    global,      ///< `items` holds the module and the name
    call,        ///< `items` holds the function, its arguments, and then any keys and values set on the result
    persistent,  ///< `items` holds the id of something outside the pickle
  };

  Kind kind = Kind::none;
  int64_t integer = 0;
  std::string_view text;
  std::vector<const PickleValue*> items;

  /// These throw a FormatError for a value of another kind, or one that is too short.
  const PickleValue& at(size_t index) const;
  int64_t as_integer() const;
  std::string_view as_text() const;
  std::string as_global() const;  ///< "module.name"
};

/// One parsed pickle, of the binary protocols 2 to 5. Its texts point into the parsed bytes.
class Pickle {
 public:
  /// Leaves `bytes` just after the pickle.
  explicit Pickle(ByteCursor& bytes);
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  const PickleValue& root() const { return *root_; }
  const std::deque<PickleValue>& values() const { return values_; }

 private:
  std::deque<PickleValue> values_;
  const PickleValue* root_;
};

}  // namespace trainer
