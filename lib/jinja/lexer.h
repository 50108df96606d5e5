#pragma once

#include <string>
#include <string_view>
#include <vector>
#include "base/error.h"

namespace trainer::jinja {

/// A mistake in a template's source.
class SyntaxError : public InputError {
 public:
  template <class... Args>
  SyntaxError(int line, std::format_string<Args...> format, Args&&... args)
      : InputError("line {}: {}", line, format_text(format, std::forward<Args>(args)...)) {}
};

SyntaxError too_deep(int line);

struct Token {
  enum class Type { text, open_print, open_tag, close, name, string, integer, real, sign, end };

  Type type;
  std::string text;  ///< a string's, after its escapes
  int line;
};

/// With Jinja's `trim_blocks` and `lstrip_blocks`. The last token is `end`.
std::vector<Token> tokenize(std::string_view source);

}  // namespace trainer::jinja
