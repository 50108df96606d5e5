#pragma once

#include <array>
#include <bitset>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "text/vocabulary.h"
#include "text/word_cache.h"

namespace trainer::text {

struct BpeOptions {
  bool byte_level = false;     ///< words start as bytes, spelt by `spell_bytes`, rather than as characters
  bool byte_fallback = false;  ///< a character without a token becomes its bytes' `fallback_token`s
  bool ignore_merges = false;  ///< a word that is a token is not merged at all
  bool fuse_unknown = false;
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
  static constexpr uint32_t no_rank = UINT32_MAX;

  struct Merge {
    int32_t left = -1;
    int32_t right = -1;
    uint32_t rank = no_rank;
    int32_t result = -1;
  };

  void add_merge(const MergeRule& rule, uint32_t rank);
  size_t slot_of(int32_t left, int32_t right) const;
  const Merge& merge_of(int32_t left, int32_t right) const { return merges_[slot_of(left, right)]; }

  void encode_afresh(std::string_view word, WordCache& cache, std::vector<int32_t>& ids) const;
  void merge(std::string_view part, std::vector<int32_t>& ids) const;
  /// Appends the tokens that merging starts from. Returns whether all of `text` had some.
  bool append_symbols(std::string_view text, std::vector<int32_t>& ids) const;
  /// These merge in place, and return how many symbols are left.
  size_t merge_few(std::span<int32_t> symbols) const;
  size_t merge_many(std::span<int32_t> symbols) const;

  Vocabulary vocabulary_;
  BpeOptions options_;
  int32_t unknown_ = -1;
  std::array<int32_t, 256> byte_ids_{};  ///< byte-level or fallback tokens; -1 where there is none
  std::vector<Merge> merges_;            ///< a hash table
  std::bitset<65536> joinable_;          ///< the pairs of neighbouring bytes that may end up in one token
};

}  // namespace trainer::text
