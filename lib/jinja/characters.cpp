#include "jinja/characters.h"

#include <algorithm>
#include <clocale>
#include <cstring>
#include <cwctype>
#include "base/utf8.h"

namespace trainer::jinja {
namespace {

struct Range {
  char32_t first, last;
};

bool within(std::span<const Range> ranges, char32_t code) {
  return std::ranges::any_of(ranges, [&](Range range) { return code >= range.first && code <= range.last; });
}

locale_t unicode() {
  static const locale_t locale = ::newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  if (!locale) throw Fault("changing the case of letters outside ASCII needs the locale C.UTF-8, which is missing");
  return locale;
}

char32_t lower(char32_t code) {
  if (code >= 0x80) return ::towlower_l(code, unicode());
  return code >= 'A' && code <= 'Z' ? code + 32 : code;
}

char32_t upper(char32_t code) {
  if (code >= 0x80) return ::towupper_l(code, unicode());
  return code >= 'a' && code <= 'z' ? code - 32 : code;
}

bool has_case(char32_t code) { return lower(code) != upper(code) || code == U'ß'; }

void append_upper(char32_t code, bool starts_word, std::string& out) {
  // Those whose capital is several letters, or is another one at the start of a word.
  static constexpr Range irregular[] = {{0x149, 0x149},   {0x1C4, 0x1CC},  {0x1F0, 0x1F3},   {0x390, 0x390},
                                        {0x3B0, 0x3B0},   {0x587, 0x587},  {0x1E96, 0x1E9A}, {0x1F50, 0x1F56},
                                        {0x1F80, 0x1FFC}, {0xFB00, 0xFB17}};
  if (within(irregular, code)) throw Fault("the capital of U+{:04X} is not supported", uint32_t{code});
  const bool georgian = code >= 0x10D0 && code <= 0x10FF;
  if (code == U'ß') {
    out += starts_word ? "Ss" : "SS";
  } else {
    append_char(georgian && starts_word ? code : upper(code), out);
  }
}

}  // namespace

bool is_space(char32_t code) {
  static constexpr Range spaces[] = {{0x85, 0x85},     {0xA0, 0xA0},     {0x1680, 0x1680}, {0x2000, 0x200A},
                                     {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}};
  return code < 0x80 ? (code >= 9 && code <= 13) || (code >= 0x1C && code <= ' ') : within(spaces, code);
}

bool is_line_break(char32_t code) {
  static constexpr Range breaks[] = {{10, 13}, {0x1C, 0x1E}, {0x85, 0x85}, {0x2028, 0x2029}};
  return within(breaks, code);
}

bool is_printable(char32_t code) {
  // Controls, format characters, separators and private use. Unassigned characters count as printable.
  static constexpr Range hidden[] = {{0x7F, 0xA0},       {0xAD, 0xAD},       {0x600, 0x605},     {0x61C, 0x61C},
                                     {0x6DD, 0x6DD},     {0x70F, 0x70F},     {0x890, 0x891},     {0x8E2, 0x8E2},
                                     {0x1680, 0x1680},   {0x180E, 0x180E},   {0x2000, 0x200F},   {0x2028, 0x202F},
                                     {0x205F, 0x206F},   {0x3000, 0x3000},   {0xE000, 0xF8FF},   {0xFDD0, 0xFDEF},
                                     {0xFEFF, 0xFEFF},   {0xFFF0, 0xFFFB},   {0xFFFE, 0xFFFF},   {0x110BD, 0x110BD},
                                     {0x110CD, 0x110CD}, {0x13430, 0x1343F}, {0x1BCA0, 0x1BCA3}, {0x1D173, 0x1D17A},
                                     {0xE0000, 0xE00FF}, {0xE01F0, 0x10FFFF}};
  return code < 0x7F ? code >= ' ' : !within(hidden, code);
}

size_t skip_spaces(std::string_view text, size_t from) {
  while (from < text.size() && is_space(char_at(text, from))) from += char_size(text[from]);
  return from;
}

size_t end_without_spaces(std::string_view text) {
  size_t end = text.size();
  while (end > 0 && is_space(char_before(text, end))) end = char_start(text, end - 1);
  return end;
}

size_t count_characters(std::string_view text) { return text.size() - std::ranges::count_if(text, is_inner_byte); }

size_t find_text(std::string_view text, std::string_view part, size_t from) {
  if (part.size() > text.size() - from) return std::string_view::npos;
  if (part.empty()) return from;
  const void* found = ::memmem(text.data() + from, text.size() - from, part.data(), part.size());
  return found ? static_cast<const char*>(found) - text.data() : std::string_view::npos;
}

Value with_case(Heap& heap, const Value& string, Case wanted) {
  heap.step(string.size);
  const std::string_view whole = string.view();
  Text out(heap, string.size);
  std::string letter;
  size_t at = 0;
  char32_t before = ' ';
  out.rewrite(string, [&](std::string_view piece) {
    for (const size_t end = at + piece.size(); at < end;) {
      const char32_t code = char_at(whole, at);
      const bool starts_word = (wanted == Case::capitalized && at == 0) || (wanted == Case::title && !has_case(before));
      const bool follows_gap = wanted == Case::title_filter &&
                               (is_space(before) || std::u32string_view(U"-({[<").find(before) != std::string::npos);
      at += char_size(whole[at]);
      letter.clear();
      if (wanted == Case::upper || starts_word || follows_gap) {
        append_upper(code, starts_word, letter);
      } else if (code == U'İ') {
        letter = "i\u0307";
      } else if (code == U'Σ' && has_case(before) && (at == whole.size() || !has_case(char_at(whole, at)))) {
        letter = "ς";
      } else {
        append_char(lower(code), letter);
      }
      out.append(letter);
      before = code;
    }
  });
  Value result = out.value();
  result.markup = string.markup;
  return result;
}

}  // namespace trainer::jinja
