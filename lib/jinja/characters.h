#pragma once

#include <string_view>
#include "jinja/value.h"

/// What Python holds of the characters of a string.
namespace trainer::jinja {

bool is_space(char32_t code);
bool is_line_break(char32_t code);

/// Whether `repr` writes it as it is.
bool is_printable(char32_t code);

/// The offset of the first character from `from` on that is no space, and the end of the last.
size_t skip_spaces(std::string_view text, size_t from = 0);
size_t end_without_spaces(std::string_view text);

size_t count_characters(std::string_view text);

/// Like `text.find`, in linear time.
size_t find_text(std::string_view text, std::string_view part, size_t from = 0);

enum class Case {
  lower,
  upper,
  capitalized,
  title,         ///< the method, for which a word is a run of letters
  title_filter,  ///< the filter, for which words start after spaces, hyphens and opening brackets
};

Value with_case(Heap& heap, const Value& string, Case wanted);

}  // namespace trainer::jinja
