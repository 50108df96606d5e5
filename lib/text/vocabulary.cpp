#include "text/vocabulary.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <utility>

#include "base/error.h"
#include "text/unicode.h"

namespace trainer::text {
namespace {

uint32_t hash_of(std::string_view token) { return XXH3_64bits(token.data(), token.size()); }

/// Bytes that print in Latin-1 stand for themselves; the others are numbered from U+0100 on.
constexpr auto character_of_byte = [] {
  std::array<char32_t, 256> table{};
  char32_t next = 256;
  for (char32_t byte = 0; byte < 256; ++byte) {
    const bool prints = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
    table[byte] = prints ? byte : next++;
  }
  return table;
}();

constexpr auto byte_of_character = [] {
  std::array<int16_t, 512> table{};
  table.fill(-1);
  for (int16_t byte = 0; byte < 256; ++byte) table[character_of_byte[byte]] = byte;
  return table;
}();

}  // namespace

size_t Vocabulary::slot_of(std::string_view token, uint32_t hash) const {
  for (size_t slot = hash;; ++slot) {
    slot &= slots_.size() - 1;
    const Entry& entry = slots_[slot];
    if (entry.id < 0 || (entry.hash == hash && text_of(entry) == token)) return slot;
  }
}

void Vocabulary::add(std::string_view token, int64_t id) {
  if (token.size() > most_token_bytes) {
    throw InputError("token {} has {} bytes; the limit is {}", id, token.size(), most_token_bytes);
  }
  if (id < 0 || id >= most_ids) {
    throw InputError("the token \"{}\" has the id {}; ids go from 0 to {}", token, id, most_ids - 1);
  }
  if (++count_ * 2 > slots_.size()) {
    for (const Entry& entry : std::exchange(slots_, std::vector<Entry>(slots_.size() * 4))) {
      if (entry.id >= 0) slots_[slot_of(text_of(entry), entry.hash)] = entry;
    }
  }
  const Entry entry{static_cast<uint32_t>(texts_.size()), static_cast<uint32_t>(token.size()), static_cast<int32_t>(id),
                    hash_of(token)};
  slots_[slot_of(token, entry.hash)] = entry;
  texts_ += token;
  if (id >= size()) by_id_.resize(id + 1);
  by_id_[id] = entry;
  longest_ = std::max(longest_, token.size());
}

std::optional<int32_t> Vocabulary::find(std::string_view token) const {
  const int32_t id = slots_[slot_of(token, hash_of(token))].id;
  return id < 0 ? std::nullopt : std::optional(id);
}

std::string_view Vocabulary::token(int32_t id) const { return id >= 0 && id < size() ? text_of(by_id_[id]) : ""; }

bool Vocabulary::has_token_across(std::string_view text, size_t offset) const {
  for (size_t size = 2; size <= longest_; ++size) {
    for (size_t begin = offset - std::min(offset, size - 1); begin < offset && begin + size <= text.size(); ++begin) {
      if (!is_inner_byte(text[begin]) && find(text.substr(begin, size))) return true;
    }
  }
  return false;
}

std::string spell_bytes(std::string_view bytes) {
  std::string token(2 * bytes.size(), '\0');
  size_t size = 0;
  for (const char byte : bytes) {
    const char32_t code = character_of_byte[static_cast<uint8_t>(byte)];
    if (code >= 0x80) token[size++] = static_cast<char>(0xC0 | code >> 6);
    token[size++] = static_cast<char>(code >= 0x80 ? 0x80 | (code & 0x3F) : code);
  }
  token.resize(size);
  return token;
}

std::string unspell_bytes(std::string_view token) {
  std::string bytes;
  for (size_t at = 0; at < token.size(); at += char_size(token[at])) {
    const char32_t code = char_at(token, at);
    if (code >= byte_of_character.size() || byte_of_character[code] < 0) return std::string(token);
    bytes += static_cast<char>(byte_of_character[code]);
  }
  return bytes;
}

std::string fallback_token(uint8_t byte) { return format_text("<0x{:02X}>", byte); }

std::optional<char> fallback_byte(std::string_view token) {
  if (token.size() != 6 || !token.starts_with("<0x") || token[5] != '>') return std::nullopt;
  uint8_t byte = 0;
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5]) return std::nullopt;
  return static_cast<char>(byte);
}

}  // namespace trainer::text
