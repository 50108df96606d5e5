#pragma once

#include <cstdint>
#include <string>
#include <string_view>

/// Characters of valid UTF-8 text.
namespace trainer {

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

inline void append_char(char32_t code, std::string& text) {
  const int inner = int{code >= 0x80} + int{code >= 0x800} + int{code >= 0x10000};
  text += static_cast<char>(inner == 0 ? code : 0xFF80 >> inner | code >> 6 * inner);
  for (int i = inner - 1; i >= 0; --i) text += static_cast<char>(0x80 | (code >> 6 * i & 0x3F));
}

}  // namespace trainer
