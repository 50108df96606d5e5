#include "text/bpe.h"

#include <algorithm>
#include <bit>
#include <queue>

#include "base/error.h"
#include "text/unicode.h"

namespace trainer::text {
namespace {

/// Up to this many symbols, scanning for the best pair is faster than keeping a heap.
constexpr size_t few_symbols = 96;
constexpr size_t longest_cached_part = 256;

size_t pair_of(char first, char second) { return static_cast<uint8_t>(first) * 256U + static_cast<uint8_t>(second); }

}  // namespace

Bpe::Bpe(Vocabulary vocabulary, std::span<const MergeRule> rules, BpeOptions options)
    : vocabulary_(std::move(vocabulary)), options_(std::move(options)), merges_(std::bit_ceil(rules.size() * 2 + 1)) {
  if (options_.unknown) unknown_ = vocabulary_.find(*options_.unknown).value_or(-1);
  for (int value = 0; value < 256; ++value) {
    const auto byte = static_cast<char>(value);
    const std::string token = options_.byte_level ? spell_bytes({&byte, 1}) : fallback_token(value);
    byte_ids_[value] = options_.byte_level || options_.byte_fallback ? vocabulary_.find(token).value_or(-1) : -1;
    if (byte_ids_[value] >= 0) continue;
    // What has no token is dropped or fused, so anything may become its neighbour's neighbour.
    if (!options_.byte_level) joinable_.set();
    for (int other = 0; other < 256; ++other) joinable_.set(value * 256 + other).set(other * 256 + value);
  }
  for (uint32_t rank = 0; rank < rules.size(); ++rank) add_merge(rules[rank], rank);
}

void Bpe::add_merge(const MergeRule& rule, uint32_t rank) {
  const auto& [left, right] = rule;
  const auto id_of = [&](std::string_view token) {
    const auto id = vocabulary_.find(token);
    if (id && !token.empty()) return *id;
    throw InputError("merge {} (\"{}\" with \"{}\") needs the token \"{}\", which the vocabulary lacks", rank + 1,
                     rule[0], rule[1], token);
  };
  const Merge merge{id_of(left), id_of(right), rank, id_of(std::string(left).append(right))};
  merges_[slot_of(merge.left, merge.right)] = merge;
  if (options_.byte_level) {
    joinable_.set(pair_of(unspell_bytes(left.substr(char_start(left, left.size() - 1))).back(),
                          unspell_bytes(right.substr(0, char_size(right[0])))[0]));
  } else if (options_.byte_fallback && (fallback_byte(left) || fallback_byte(right))) {
    throw InputError("merge {} (\"{}\" with \"{}\") joins a byte fallback token, which is not supported", rank + 1,
                     left, right);
  } else {
    joinable_.set(pair_of(left.back(), right[0]));
  }
}

size_t Bpe::slot_of(int32_t left, int32_t right) const {
  const uint64_t pair = static_cast<uint64_t>(left) << 24 | static_cast<uint64_t>(right);
  for (size_t slot = pair * 0x9E3779B97F4A7C15ULL >> 36;; ++slot) {
    slot &= merges_.size() - 1;
    const Merge& merge = merges_[slot];
    if (merge.left < 0 || (merge.left == left && merge.right == right)) return slot;
  }
}

void Bpe::encode_afresh(std::string_view word, WordCache& cache, std::vector<int32_t>& ids) const {
  if (options_.ignore_merges && word.size() <= vocabulary_.longest()) {
    if (const auto id = options_.byte_level ? vocabulary_.find(spell_bytes(word)) : vocabulary_.find(word)) {
      return ids.push_back(*id);
    }
  }
  // The parts between bytes that nothing joins merge on their own, and repeat more often than whole words do.
  for (size_t begin = 0, end = 1; begin < word.size(); begin = end++) {
    while (end < word.size() && (joinable_[pair_of(word[end - 1], word[end])] || is_inner_byte(word[end]))) ++end;
    const std::string_view part = word.substr(begin, end - begin);
    if (part.size() > longest_cached_part || (part.size() == word.size() && part.size() <= 32)) {
      merge(part, ids);
    } else if (const auto key = WordCache::key_of(part, false); !cache.append(key, ids)) {
      const size_t first = ids.size();
      merge(part, ids);
      cache.insert(key, std::span(ids).subspan(first));
    }
  }
}

void Bpe::merge(std::string_view part, std::vector<int32_t>& ids) const {
  const size_t first = ids.size();
  append_symbols(part, ids);
  const auto symbols = std::span(ids).subspan(first);
  if (symbols.size() > 1)
    ids.resize(first + (symbols.size() <= few_symbols ? merge_few(symbols) : merge_many(symbols)));
}

bool Bpe::append_symbols(std::string_view text, std::vector<int32_t>& ids) const {
  const auto byte_id = [&](char byte) { return byte_ids_[static_cast<uint8_t>(byte)]; };
  bool complete = true;
  bool after_unknown = false;
  for (size_t at = 0; at < text.size();) {
    const std::string_view unit = text.substr(at, options_.byte_level ? 1 : char_size(text[at]));
    at += unit.size();
    const int32_t id = options_.byte_level ? byte_id(unit[0]) : vocabulary_.find(unit).value_or(-1);
    const bool known = id >= 0 || std::ranges::all_of(unit, [&](char byte) { return byte_id(byte) >= 0; });
    if (id >= 0) {
      ids.push_back(id);
    } else if (known) {
      for (const char byte : unit) ids.push_back(byte_id(byte));
    } else if (unknown_ >= 0 && !(after_unknown && options_.fuse_unknown)) {
      ids.push_back(unknown_);
    }
    after_unknown = !known;
    complete = complete && known;
  }
  return complete;
}

size_t Bpe::merge_few(std::span<int32_t> symbols) const {
  // A symbol's pair with its successor, as rank and position: the least of them is the next merge.
  std::array<uint64_t, few_symbols> pairs;
  std::array<int32_t, few_symbols> results;
  std::array<uint8_t, few_symbols + 1> next;
  std::array<uint8_t, few_symbols + 1> previous;
  const size_t count = symbols.size();
  const auto rank_pair = [&](size_t i) {
    const Merge merge = next[i] < count ? merge_of(symbols[i], symbols[next[i]]) : Merge{};
    pairs[i] = uint64_t{merge.rank} << 8 | i;
    results[i] = merge.result;
  };
  for (size_t i = 0; i < count; ++i) {
    next[i] = i + 1;
    previous[i + 1] = i;
    rank_pair(i);
  }
  for (;;) {
    uint64_t best = UINT64_MAX;
    for (size_t i = 0; i < count; ++i) best = std::min(best, pairs[i]);
    if (best >> 8 >= no_rank) break;
    const size_t i = best & 0xFF;
    symbols[i] = results[i];
    pairs[next[i]] = UINT64_MAX;
    next[i] = next[next[i]];
    previous[next[i]] = i;
    rank_pair(i);
    if (i > 0) rank_pair(previous[i]);
  }
  size_t left = 0;
  for (size_t i = 0; i < count; i = next[i]) symbols[left++] = symbols[i];
  return left;
}

size_t Bpe::merge_many(std::span<int32_t> symbols) const {
  if (symbols.size() >= UINT32_MAX) throw InputError("a word has over 4 GiB; break it up with spaces or line breaks");
  const auto count = static_cast<uint32_t>(symbols.size());
  struct Link {
    uint32_t previous;
    uint32_t next;
    uint32_t rank;  ///< of the pair with the next symbol; tells which entries of the heap still hold
  };
  std::vector<Link> links(count + 1);
  std::priority_queue<uint64_t, std::vector<uint64_t>, std::greater<>> pairs;
  const auto rank_pair = [&](uint32_t i) {
    links[i].rank = links[i].next < count ? merge_of(symbols[i], symbols[links[i].next]).rank : no_rank;
    if (links[i].rank != no_rank) pairs.push(uint64_t{links[i].rank} << 32 | i);
  };
  for (uint32_t i = 0; i < count; ++i) {
    links[i] = {i - 1, i + 1, no_rank};
    rank_pair(i);
  }
  while (!pairs.empty()) {
    const uint64_t best = pairs.top();
    pairs.pop();
    const auto i = static_cast<uint32_t>(best);
    if (links[i].rank != best >> 32) continue;
    const uint32_t absorbed = links[i].next;
    symbols[i] = merge_of(symbols[i], symbols[absorbed]).result;
    links[absorbed].rank = no_rank;
    links[i].next = links[absorbed].next;
    links[links[i].next].previous = i;
    rank_pair(i);
    if (i > 0) rank_pair(links[i].previous);
  }
  size_t left = 0;
  for (uint32_t i = 0; i < count; i = links[i].next) symbols[left++] = symbols[i];
  return left;
}

bool Bpe::is_seam(std::string_view text, size_t offset) const {
  if (!joinable_[pair_of(text[offset - 1], text[offset])]) return true;
  if (std::vector<int32_t> symbols; !append_symbols(text, symbols)) return false;
  if (!options_.byte_level) return !vocabulary_.has_token_across(text, offset);
  return !vocabulary_.has_token_across(spell_bytes(text), spell_bytes(text.substr(0, offset)).size());
}

}  // namespace trainer::text
