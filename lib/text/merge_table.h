#pragma once

#include <bit>
#include <cstdint>
#include <vector>

#include "base/error.h"

namespace trainer::text {

/// The rank of each pair of tokens that merges. Encoding waits mostly for this table's memory, so the hash table
/// holds only ranks, and the merges lie in order of rank, the frequent ones together.
class MergeTable {
 public:
  static constexpr int32_t no_rank = (1 << 23) - 1;

  explicit MergeTable(size_t count) {
    if (count >= no_rank) throw InputError("there are {} merges; the limit is {}", count, no_rank - 1);
    slots_.assign(std::bit_ceil(count * 2 + 1), no_rank);
  }

  /// Adds the merge of the next rank. Of two merges of one pair, the later counts.
  void add(int32_t left, int32_t right, int32_t result) {
    const auto rank = static_cast<int32_t>(merges_.size());
    slots_[slot_of(left, right)] = tag_of(hash_of(left, right)) | rank;
    merges_.push_back({left, right, result});
    if ((left | right) < low_ids) low_pairs_[left * low_ids + right] = rank;
  }

  int32_t rank(int32_t left, int32_t right) const {
    return (left | right) < low_ids ? low_pairs_[left * low_ids + right] : slots_[slot_of(left, right)] & no_rank;
  }

  int32_t result(int32_t rank) const { return merges_[rank].result; }

  /// For each of `ids` tokens, the lowest rank of a merge that consumes it.
  std::vector<int32_t> first_uses(int32_t ids) const {
    std::vector<int32_t> ranks(ids, no_rank);
    for (auto rank = static_cast<int32_t>(merges_.size()); rank-- > 0;) {
      ranks[merges_[rank].left] = ranks[merges_[rank].right] = rank;
    }
    return ranks;
  }

 private:
  /// Byte-level vocabularies start with the bytes and the most frequent merges; their pairs are looked up directly.
  static constexpr int32_t low_ids = 512;

  struct Merge {
    int32_t left;
    int32_t right;
    int32_t result;
  };

  static uint64_t hash_of(uint64_t left, uint64_t right) { return (left << 24 | right) * 0x9E3779B97F4A7C15ULL; }
  /// Eight more bits of the hash, kept above the rank, tell most other pairs apart without a look at their merge.
  static int32_t tag_of(uint64_t hash) { return static_cast<int32_t>(hash >> 56 << 23); }

  size_t slot_of(int32_t left, int32_t right) const {
    const uint64_t hash = hash_of(left, right);
    for (size_t slot = hash >> 32;; ++slot) {
      slot &= slots_.size() - 1;
      if (slots_[slot] == no_rank) return slot;
      const int32_t rank = slots_[slot] ^ tag_of(hash);
      if (rank < no_rank && merges_[rank].left == left && merges_[rank].right == right) return slot;
    }
  }

  std::vector<Merge> merges_;
  std::vector<int32_t> slots_;
  std::vector<int32_t> low_pairs_ = std::vector<int32_t>(low_ids * low_ids, no_rank);
};

}  // namespace trainer::text
