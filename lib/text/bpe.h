#pragma once

#include <array>
#include <bitset>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "text/merge_table.h"
#include "text/vocabulary.h"
#include "text/word_cache.h"

namespace trainer::text {

struct BpeOptions {
  bool byte_level = false;     ///< words start as bytes, spelt by `spell_bytes`, rather than as characters
  bool byte_fallback = false;  ///< a character without a token becomes its bytes' `fallback_token`s
  bool ignore_merges = false;  ///< a word that is a token is not merged at all
  bool fuse_unknown = false;
  bool cuts_characters = false;        ///< a word may begin or end inside a character
  std::optional<std::string> unknown;  ///< without it, what has no token is dropped
};

/// The two tokens that a merge joins.
using MergeRule = std::array<std::string_view, 2>;

/// Byte-pair encoding of single words: the leftmost pair of the lowest rank merges until none is left.
class Bpe {
 public:
  /// `rules` are in order of rank. A rule that names a token outside the vocabulary is an InputError.
  Bpe(Vocabulary vocabulary, std::span<const MergeRule> rules, BpeOptions options);

  const Vocabulary& vocabulary() const { return vocabulary_; }
  const BpeOptions& options() const { return options_; }

  /// Appends the ids of a non-empty word. Takes O(n log n) time.
  void encode(std::string_view word, WordCache& cache, std::vector<int32_t>& ids) const {
    const bool is_short = word.size() <= 32;
    const auto key = is_short ? WordCache::key_of(word, options_.ignore_merges) : WordCache::Key{};
    if (is_short && cache.append(key, ids)) return;
    const size_t first = ids.size();
    encode_afresh(word, cache, ids);
    if (is_short) cache.insert(key, std::span(ids).subspan(first));
  }

  /// Whether no merge can reach across `offset` in a word that holds `text`, which has `vocabulary().longest()`
  /// bytes on both sides of it.
  bool is_seam(std::string_view text, size_t offset) const;

 private:
  /// The token of a character below U+10000. If byte-level, its bytes make that token by merges up to `rank`.
  struct Character {
    int32_t id = -1;
    int32_t rank = MergeTable::no_rank;
  };

  void add_merge(const MergeRule& rule, int32_t rank);
  void index_characters();
  Character merged_alone(std::string_view character) const;
  /// False if no merge can join the characters on the two sides of `offset`.
  bool may_join(std::string_view word, size_t offset) const;

  void encode_afresh(std::string_view word, WordCache& cache, std::vector<int32_t>& ids) const;
  void merge(std::string_view part, std::vector<int32_t>& ids, bool is_utf8 = true) const;
  /// Appends the tokens that merging starts from. Returns whether all of `text` had some.
  bool append_symbols(std::string_view text, std::vector<int32_t>& ids, bool is_utf8 = true) const;
  /// The token of the character at `offset`, if its bytes are sure to merge into that before anything else; or -1.
  int32_t whole_character(std::string_view text, size_t offset) const;
  /// These merge in place, and return how many symbols are left.
  size_t merge_few(std::span<int32_t> symbols) const;
  size_t merge_many(std::span<int32_t> symbols) const;

  Vocabulary vocabulary_;
  BpeOptions options_;
  int32_t unknown_ = -1;
  std::array<int32_t, 256> byte_ids_{};  ///< byte-level or fallback tokens; -1 where there is none
  std::vector<Character> characters_ = std::vector<Character>(0x10000);
  MergeTable merges_;
  /// Where merges join: by a hash of the two characters if they are whole and not both ASCII, else by the two bytes.
  std::vector<bool> joins_characters_ = std::vector<bool>(1 << 19);
  std::bitset<65536> joins_bytes_;
  /// By the two bytes where it joins, the lowest rank of a merge that takes only a part of a character.
  std::vector<int32_t> first_theft_ = std::vector<int32_t>(65536, MergeTable::no_rank);
};

}  // namespace trainer::text
