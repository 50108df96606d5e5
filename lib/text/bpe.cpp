#include "text/bpe.h"

#include <algorithm>
#include <cstring>
#include <queue>

#include "base/error.h"
#include "text/unicode.h"

namespace trainer::text {
namespace {

/// Up to this many symbols, scanning for the best pair is faster than keeping a heap.
constexpr size_t few_symbols = 192;
constexpr int32_t no_rank = MergeTable::no_rank;
constexpr size_t longest_cached_part = 256;

size_t pair_of(char first, char second) { return static_cast<uint8_t>(first) * 256U + static_cast<uint8_t>(second); }

size_t character_pair_of(char32_t first, char32_t second) {
  return (uint64_t{first} << 21 | second) * 0x9E3779B97F4A7C15ULL >> 45;
}

/// The least of `values`, whose number is a multiple of four.
int32_t least_of(std::span<const int32_t> values) {
  using Four = int32_t __attribute__((vector_size(16)));
  Four least = Four{} + INT32_MAX;
  for (size_t i = 0; i < values.size(); i += 4) {
    Four four;
    std::memcpy(&four, &values[i], sizeof four);
    least = four < least ? four : least;
  }
  return std::min(std::min(least[0], least[1]), std::min(least[2], least[3]));
}

}  // namespace

Bpe::Bpe(Vocabulary vocabulary, std::span<const MergeRule> rules, BpeOptions options)
    : vocabulary_(std::move(vocabulary)), options_(std::move(options)), merges_(rules.size()) {
  if (options_.unknown) unknown_ = vocabulary_.find(*options_.unknown).value_or(-1);
  for (int value = 0; value < 256; ++value) {
    const auto byte = static_cast<char>(value);
    const std::string token = options_.byte_level ? spell_bytes({&byte, 1}) : fallback_token(value);
    byte_ids_[value] = options_.byte_level || options_.byte_fallback ? vocabulary_.find(token).value_or(-1) : -1;
    // Gemma has a token for the tab, and so none to fall back on.
    if (byte_ids_[value] >= 0 || (!options_.byte_level && is_ascii(byte) && vocabulary_.find({&byte, 1}))) continue;
    // What has no token is dropped or fused, so anything may become its neighbour's neighbour.
    if (!options_.byte_level) joins_bytes_.set();
    for (int other = 0; other < 256; ++other) {
      for (const int pair : {value * 256 + other, other * 256 + value}) {
        joins_bytes_.set(pair);
        first_theft_[pair] = -1;
      }
    }
  }
  for (int32_t rank = 0; rank < std::ssize(rules); ++rank) add_merge(rules[rank], rank);
  index_characters();
}

void Bpe::index_characters() {
  const std::vector<int32_t> first_uses = merges_.first_uses(vocabulary_.size());
  for (char32_t code = options_.byte_level ? 0x80 : 0; code < characters_.size(); ++code) {
    std::string bytes;
    append_char(code, bytes);
    if (!options_.byte_level) {
      characters_[code].id = vocabulary_.find(bytes).value_or(-1);
    } else if (const Character found = merged_alone(bytes); found.id >= 0 && first_uses[found.id] > found.rank) {
      characters_[code] = found;
    }
  }
}

Bpe::Character Bpe::merged_alone(std::string_view character) const {
  Character merged{.rank = 0};
  const auto join = [&](int32_t left, int32_t right) {
    const int32_t rank = left >= 0 && right >= 0 ? merges_.rank(left, right) : no_rank;
    merged.rank = std::max(merged.rank, rank);
    return rank == no_rank ? -1 : merges_.result(rank);
  };
  const auto id = [&](size_t i) { return byte_ids_[static_cast<uint8_t>(character[i])]; };
  if (id(0) < 0 || id(1) < 0 || id(character.size() - 1) < 0) return {};
  if (character.size() == 2) {
    merged.id = join(id(0), id(1));
  } else if (merges_.rank(id(0), id(1)) <= merges_.rank(id(1), id(2))) {
    merged.id = join(join(id(0), id(1)), id(2));
  } else {
    merged.id = join(id(0), join(id(1), id(2)));
  }
  return merged;
}

int32_t Bpe::whole_character(std::string_view text, size_t offset) const {
  const size_t end = offset + char_size(text[offset]);
  if (is_ascii(text[offset]) || is_inner_byte(text[offset]) || end - offset == 4) return -1;
  const Character& character = characters_[char_at(text, offset)];
  const auto is_safe = [&](size_t edge) {
    return edge == 0 || edge == text.size() || first_theft_[pair_of(text[edge - 1], text[edge])] > character.rank;
  };
  return is_safe(offset) && is_safe(end) ? character.id : -1;
}

void Bpe::add_merge(const MergeRule& rule, int32_t rank) {
  const auto id_of = [&](std::string_view token) {
    const auto id = vocabulary_.find(token);
    if (id && !token.empty()) return *id;
    throw InputError(R"(merge {} ("{}" with "{}") needs the token "{}", which the vocabulary lacks)", rank + 1, rule[0],
                     rule[1], token);
  };
  const auto& [left, right] = rule;
  merges_.add(id_of(left), id_of(right), id_of(std::string(left).append(right)));
  if (options_.byte_fallback && (fallback_byte(left) || fallback_byte(right))) {
    throw InputError("merge {} (\"{}\" with \"{}\") joins a byte fallback token, which is not supported", rank + 1,
                     left, right);
  }
  const std::string before = options_.byte_level ? unspell_bytes(left) : std::string(left);
  const std::string behind = options_.byte_level ? unspell_bytes(right) : std::string(right);
  const size_t last = char_start(before, before.size() - 1);
  const bool whole = !is_inner_byte(before[last]) && last + char_size(before[last]) == before.size() &&
                     char_size(behind[0]) <= behind.size();
  if (whole && !(is_ascii(before.back()) && is_ascii(behind[0]))) {
    joins_characters_[character_pair_of(char_at(before, last), char_at(behind, 0))] = true;
  } else {
    const size_t pair = pair_of(before.back(), behind[0]);
    joins_bytes_.set(pair);
    if (!whole) first_theft_[pair] = std::min(first_theft_[pair], rank);
  }
}

bool Bpe::may_join(std::string_view word, size_t offset) const {
  if (joins_bytes_[pair_of(word[offset - 1], word[offset])]) return true;
  if (is_ascii(word[offset - 1]) && is_ascii(word[offset])) return false;
  return joins_characters_[character_pair_of(char_before(word, offset), char_at(word, offset))];
}

void Bpe::encode_afresh(std::string_view word, WordCache& cache, std::vector<int32_t>& ids) const {
  if (options_.ignore_merges && word.size() <= vocabulary_.longest()) {
    if (const auto id = options_.byte_level ? vocabulary_.find(spell_bytes(word)) : vocabulary_.find(word)) {
      return ids.push_back(*id);
    }
  }
  if (options_.cuts_characters && find_invalid_utf8(word) != std::string_view::npos) return merge(word, ids, false);
  // The parts between characters that nothing joins merge on their own, and repeat more often than whole words do.
  for (size_t begin = 0, end = 0; begin < word.size(); begin = end) {
    do end += char_size(word[end]);
    while (end < word.size() && may_join(word, end));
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

void Bpe::merge(std::string_view part, std::vector<int32_t>& ids, bool is_utf8) const {
  const size_t first = ids.size();
  append_symbols(part, ids, is_utf8);
  const auto symbols = std::span(ids).subspan(first);
  if (symbols.size() > 1)
    ids.resize(first + (symbols.size() <= few_symbols ? merge_few(symbols) : merge_many(symbols)));
}

bool Bpe::append_symbols(std::string_view text, std::vector<int32_t>& ids, bool is_utf8) const {
  const auto byte_id = [&](char byte) { return byte_ids_[static_cast<uint8_t>(byte)]; };
  bool complete = true;
  bool after_unknown = false;
  for (size_t at = 0; at < text.size();) {
    if (const int32_t id = options_.byte_level && is_utf8 ? whole_character(text, at) : -1; id >= 0) {
      ids.push_back(id);
      at += char_size(text[at]);
      after_unknown = false;
      continue;
    }
    const std::string_view unit = text.substr(at, options_.byte_level ? 1 : char_size(text[at]));
    at += unit.size();
    const int32_t id = options_.byte_level ? byte_id(unit[0])
                       : unit.size() < 4   ? characters_[char_at(unit, 0)].id
                                           : vocabulary_.find(unit).value_or(-1);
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
  std::array<int32_t, few_symbols + 4> pairs;
  std::array<uint8_t, few_symbols + 1> next;
  std::array<uint8_t, few_symbols + 1> previous;
  const size_t count = symbols.size();
  const auto rank_pair = [&](size_t i) {
    const int32_t rank = next[i] < count ? merges_.rank(symbols[i], symbols[next[i]]) : no_rank;
    pairs[i] = rank << 8 | static_cast<int32_t>(i);
  };
  for (size_t i = 0; i < count; ++i) {
    next[i] = i + 1;
    previous[i + 1] = i;
    rank_pair(i);
  }
  std::fill_n(&pairs[count], 4, INT32_MAX);
  for (;;) {
    const int32_t best = least_of({pairs.data(), (count + 3) / 4 * 4});
    if (best >> 8 == no_rank) break;
    const size_t i = best & 0xFF;
    symbols[i] = merges_.result(best >> 8);
    pairs[next[i]] = INT32_MAX;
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
    int32_t rank;  ///< of the pair with the next symbol; tells which entries of the heap still hold
  };
  std::vector<Link> links(count + 1);
  std::priority_queue<uint64_t, std::vector<uint64_t>, std::greater<>> pairs;
  const auto rank_pair = [&](uint32_t i) {
    links[i].rank = links[i].next < count ? merges_.rank(symbols[i], symbols[links[i].next]) : no_rank;
    if (links[i].rank != no_rank) pairs.push(static_cast<uint64_t>(links[i].rank) << 32 | i);
  };
  for (uint32_t i = 0; i < count; ++i) {
    links[i] = {i - 1, i + 1, no_rank};
    rank_pair(i);
  }
  while (!pairs.empty()) {
    const uint64_t best = pairs.top();
    pairs.pop();
    const auto i = static_cast<uint32_t>(best);
    if (links[i].rank != static_cast<int32_t>(best >> 32)) continue;
    const uint32_t absorbed = links[i].next;
    symbols[i] = merges_.result(links[i].rank);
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
  if (!may_join(text, offset)) return true;
  if (std::vector<int32_t> symbols; !append_symbols(text, symbols)) return false;
  if (!options_.byte_level) return !vocabulary_.has_token_across(text, offset);
  return !vocabulary_.has_token_across(spell_bytes(text), spell_bytes(text.substr(0, offset)).size());
}

}  // namespace trainer::text
