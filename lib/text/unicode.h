#pragma once

#include <cstdint>
#include <string>
#include <string_view>

/// Characters of UTF-8 text. Only `find_invalid_utf8` takes text that may be invalid.
namespace trainer::text {

inline bool is_ascii(char byte) { return static_cast<uint8_t>(byte) < 0x80; }
inline bool is_inner_byte(char byte) { return (static_cast<uint8_t>(byte) & 0xC0) == 0x80; }

inline size_t char_size(char first_byte) {
  const auto byte = static_cast<uint8_t>(first_byte);
  return 1 + size_t{byte >= 0xC0} + size_t{byte >= 0xE0} + size_t{byte >= 0xF0};
}

/// The start of the character that holds the byte at `offset`.
inline size_t char_start(std::string_view text, size_t offset) {
  while (offset > 0 && is_inner_byte(text[offset])) --offset;
  return offset;
}

inline char32_t char_at(std::string_view text, size_t offset) {
  char32_t code = static_cast<uint8_t>(text[offset]);
  if (code < 0x80) return code;
  const size_t size = char_size(text[offset]);
  code &= 0x7F >> size;
  for (size_t i = 1; i < size; ++i) code = code << 6 | (text[offset + i] & 0x3F);
  return code;
}

inline char32_t char_before(std::string_view text, size_t offset) {
  return char_at(text, char_start(text, offset - 1));
}

void append_char(char32_t code, std::string& text);

/// The offset of the first sequence that is not UTF-8, or npos.
size_t find_invalid_utf8(std::string_view text);

bool is_white_space(char32_t code);
bool is_numeric(char32_t code);

/// Whether NFC keeps this character apart from all that precedes it.
bool is_nfc_boundary(char32_t code);

/// Normalization form C as of Unicode 9, the version of Hugging Face tokenizers. Returns `text` itself, or `buffer`.
std::string_view to_nfc(std::string_view text, std::string& buffer);

/// `text` itself if it does not hold `from`, else `buffer`.
std::string_view replace_all(std::string_view text, std::string_view from, std::string_view to, std::string& buffer);

}  // namespace trainer::text
