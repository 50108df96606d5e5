#pragma once

#include <source_location>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include "base/format.h"

namespace trainer {

/// A failure that is not the user's doing. The program exits with status 1.
class Error : public std::runtime_error {
 public:
  template <class... Args>
  explicit Error(std::format_string<Args...> format, Args&&... args)
      : std::runtime_error(format_text(format, std::forward<Args>(args)...)) {}
};

/// Bad input. The message names the setting or file, the value, the constraint and the remedy. Exit status 2.
class InputError : public Error {
 public:
  using Error::Error;
};

/// A setting that turned out wrong once the model, the data or the ranks were known. The message starts with `key`;
/// the command that read the config puts the file and line of that key in front.
class SettingError : public InputError {
 public:
  template <class... Args>
  SettingError(std::string key, std::format_string<Args...> format, Args&&... args)
      : InputError("{} {}", key, format_text(format, std::forward<Args>(args)...)), key_(std::move(key)) {}

  const std::string& key() const { return key_; }

 private:
  std::string key_;
};

[[noreturn]] void broken_invariant(const char* what, const std::source_location& where);

/// Checks an invariant of the program, in every build type.
inline void ensure(bool holds, const char* what, const std::source_location& where = std::source_location::current()) {
  if (!holds) broken_invariant(what, where);
}

/// The candidate with the least edit distance to `word`, for "did you mean" messages. Empty if there is none.
std::string nearest(std::string_view word, std::span<const std::string> candidates);

/// "a, b or c"
std::string list_of(std::span<const std::string> items, std::string_view conjunction = "or");

}  // namespace trainer
