#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/utf8.h"

/// Characters of UTF-8 text. Only `find_invalid_utf8` takes text that may be invalid.
namespace trainer::text {

/// The offset of the first sequence that is not UTF-8, or npos.
size_t find_invalid_utf8(std::string_view text);

bool is_white_space(char32_t code);
bool is_numeric(char32_t code);
bool is_punctuation(char32_t code);

/// Whether NFC keeps this character apart from all that precedes it.
bool is_nfc_boundary(char32_t code);

/// Normalization form C as of Unicode 9, the version of Hugging Face tokenizers. Returns `text` itself, or `buffer`.
std::string_view to_nfc(std::string_view text, std::string& buffer);

/// `text` itself if it does not hold `from`, else `buffer`.
std::string_view replace_all(std::string_view text, std::string_view from, std::string_view to, std::string& buffer);

}  // namespace trainer::text
