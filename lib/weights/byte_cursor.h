#pragma once

#include <cstdint>
#include <string_view>

#include "base/error.h"

namespace trainer {

/// What is wrong with a file's content, worded to follow the file's name.
class FormatError : public InputError {
 public:
  using InputError::InputError;
};

/// Takes fields off the front of some bytes, and never reads past their end.
class ByteCursor {
 public:
  /// `what` names the bytes in errors. Both views must outlive the cursor.
  ByteCursor(std::string_view bytes, std::string_view what) : rest_(bytes), what_(what) {}

  std::string_view rest() const { return rest_; }

  std::string_view take(uint64_t count) {
    if (count > rest_.size()) throw FormatError("is damaged or cut short: its {} ends too early", what_);
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  /// A little-endian integer.
  template <class Integer>
  Integer take() {
    Integer value = 0;
    take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

  /// The bytes up to the next newline, which is dropped.
  std::string_view take_line() {
    const std::string_view line = take(rest_.find('\n'));
    take(1);
    return line;
  }

 private:
  std::string_view rest_;
  std::string_view what_;
};

}  // namespace trainer
