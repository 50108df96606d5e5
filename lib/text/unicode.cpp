#include "text/unicode.h"

#include <simdjson.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <vector>

namespace trainer::text {
namespace {

/// Ranges that hold the marks and compositions added after Unicode 9. Hugging Face tokenizers leaves them alone.
constexpr auto after_unicode_9 = std::to_array<std::array<char32_t, 2>>(
    {{0x7FD, 0x7FD},     {0x897, 0x89F},     {0x8CA, 0x8D3},     {0x9FE, 0x9FE},     {0xC3C, 0xC3C},
     {0xD3B, 0xD3C},     {0xEBA, 0xEBA},     {0x1715, 0x1715},   {0x1ABF, 0x1AFF},   {0x1DF6, 0x1DFA},
     {0xA82C, 0xA82C},   {0x105C0, 0x105FF}, {0x10D00, 0x10FFF}, {0x11070, 0x11070}, {0x1133B, 0x1133B},
     {0x11380, 0x113FF}, {0x1145E, 0x1145E}, {0x11800, 0x11AAF}, {0x11D00, 0x11FFF}, {0x16100, 0x1613F},
     {0x16D40, 0x16D7F}, {0x16FF0, 0x16FF1}, {0x1E030, 0x1E7FF}});

bool is_after_unicode_9(char32_t code) {
  return std::ranges::any_of(after_unicode_9, [&](auto range) { return range[0] <= code && code <= range[1]; });
}

uint8_t combining_class(int32_t code) { return utf8proc_get_property(code)->combining_class; }

/// utf8proc's own sorting of marks takes quadratic time, so only its other two phases are used.
void compose(std::u32string_view characters, std::vector<int32_t>& codes) {
  constexpr auto options = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
  codes.clear();
  for (const char32_t code : characters) {
    std::array<int32_t, 4> parts{};
    const auto count = utf8proc_decompose_char(static_cast<int32_t>(code), parts.data(), 4, options, nullptr);
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
  }
  for (auto marks = codes.begin(); marks != codes.end();) {
    marks = std::find_if(marks, codes.end(), combining_class);
    const auto end = std::find_if_not(marks, codes.end(), combining_class);
    if (end - marks > 1) std::ranges::stable_sort(marks, end, {}, combining_class);
    marks = end;
  }
  codes.resize(utf8proc_normalize_utf32(codes.data(), std::ssize(codes), options));
}

constexpr uint8_t unsettled = 255;

/// The quick check of Unicode's annex 15: a character's combining class, or `unsettled` if NFC may change it.
uint8_t work_out_quick_class(char32_t code) {
  const utf8proc_property_t& property = *utf8proc_get_property(static_cast<int32_t>(code));
  const bool joins_hangul = (code >= 0x1161 && code <= 0x1175) || (code >= 0x11A8 && code <= 0x11C2);
  const bool decomposes = property.decomp_seqindex != UINT16_MAX && property.decomp_type == 0;
  if (!joins_hangul && !decomposes && !property.comb_issecond && property.combining_class == 0) return 0;
  if (is_after_unicode_9(code)) return 0;
  if (joins_hangul || property.comb_issecond) return unsettled;
  std::vector<int32_t> codes;
  compose({&code, 1}, codes);
  return codes.size() == 1 && codes[0] == static_cast<int32_t>(code) ? property.combining_class : unsettled;
}

uint8_t quick_class(char32_t code) {
  static const auto basic_plane = [] {
    std::vector<uint8_t> classes(0x10000);
    for (char32_t i = 0; i < classes.size(); ++i) classes[i] = work_out_quick_class(i);
    return classes;
  }();
  return code < 0x10000 ? basic_plane[code] : work_out_quick_class(code);
}

}  // namespace

size_t find_invalid_utf8(std::string_view text) {
  if (simdjson::validate_utf8(text)) return std::string_view::npos;
  const auto* bytes = reinterpret_cast<const uint8_t*>(text.data());
  for (int64_t offset = 0;;) {
    int32_t code = 0;
    const auto size = utf8proc_iterate(bytes + offset, std::ssize(text) - offset, &code);
    if (size <= 0) return offset;
    offset += size;
  }
}

bool is_white_space(char32_t code) {
  const auto category = utf8proc_category(static_cast<int32_t>(code));
  return (code >= 9 && code <= 13) || code == 0x85 ||
         (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

bool is_numeric(char32_t code) {
  const auto category = utf8proc_category(static_cast<int32_t>(code));
  return category >= UTF8PROC_CATEGORY_ND && category <= UTF8PROC_CATEGORY_NO;
}

bool is_nfc_boundary(char32_t code) { return quick_class(code) == 0; }

std::string_view to_nfc(std::string_view text, std::string& buffer) {
  std::u32string characters;
  std::vector<int32_t> codes;
  size_t copied = 0;
  size_t boundary = 0;
  uint8_t previous = 0;
  buffer.clear();
  for (size_t at = 0; at < text.size();) {
    // Everything below U+0300, whose first byte is 0xCC, is a boundary.
    if (static_cast<uint8_t>(text[at]) < 0xCC) {
      while (at < text.size() && static_cast<uint8_t>(text[at]) < 0xCC) ++at;
      boundary = char_start(text, at - 1);
      previous = 0;
      continue;
    }
    const uint8_t current = quick_class(char_at(text, at));
    if (current == 0) boundary = at;
    at += char_size(text[at]);
    if (current == 0 || (current != unsettled && current >= previous)) {
      previous = current;
      continue;
    }
    while (at < text.size() && !is_nfc_boundary(char_at(text, at))) at += char_size(text[at]);
    if (is_after_unicode_9(char_at(text, boundary))) boundary += char_size(text[boundary]);
    buffer += text.substr(copied, boundary - copied);
    characters.clear();
    for (; boundary < at; boundary += char_size(text[boundary])) characters += char_at(text, boundary);
    compose(characters, codes);
    for (const int32_t code : codes) append_char(code, buffer);
    copied = at;
  }
  if (copied == 0) return text;
  return buffer += text.substr(copied);
}

std::string_view replace_all(std::string_view text, std::string_view from, std::string_view to, std::string& buffer) {
  size_t at = text.find(from);
  if (at == std::string_view::npos) return text;
  buffer.clear();
  for (; at != std::string_view::npos; at = text.find(from)) {
    buffer.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  return buffer += text;
}

}  // namespace trainer::text
