#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace trainer::text {

/// Tokens by id, and ids by token.
class Vocabulary {
 public:
  static constexpr int64_t most_ids = int64_t{1} << 24;
  static constexpr size_t most_token_bytes = 4096;

  /// An id or a token beyond the limits is an InputError.
  void add(std::string_view token, int64_t id);

  std::optional<int32_t> find(std::string_view token) const;
  /// Empty if the id has no token.
  std::string_view token(int32_t id) const;

  /// The largest id, plus one.
  int32_t size() const { return static_cast<int32_t>(by_id_.size()); }
  /// The bytes of the longest token.
  size_t longest() const { return longest_; }

  /// Whether some token occurs in `text` with bytes on both sides of `offset`.
  bool has_token_across(std::string_view text, size_t offset) const;

 private:
  struct Entry {
    uint32_t begin = 0;
    uint32_t size = 0;
    int32_t id = -1;
    uint32_t hash = 0;
  };

  std::string_view text_of(const Entry& entry) const { return {texts_.data() + entry.begin, entry.size}; }
  size_t slot_of(std::string_view token, uint32_t hash) const;

  std::string texts_;
  std::vector<Entry> by_id_;
  std::vector<Entry> slots_ = std::vector<Entry>(1024);
  size_t count_ = 0;
  size_t longest_ = 0;
};

/// Byte-level tokenizers spell each byte as one printable character.
std::string spell_bytes(std::string_view bytes);
/// The reverse. A token with any other character stands for itself.
std::string unspell_bytes(std::string_view token);

/// The token "<0x0A>" for the byte 10, and so on.
std::string fallback_token(uint8_t byte);
std::optional<char> fallback_byte(std::string_view token);

}  // namespace trainer::text
