#pragma once

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>
#include <vector>

namespace trainer::text {

/// The ids of words seen lately. It starts small, and starts afresh whenever it is full, at 12 MiB at the most.
class WordCache {
 public:
  /// A word of up to 15 bytes and its size, or the 128-bit hash of a longer one. Never all zero.
  struct Key {
    uint64_t low = 0;
    uint64_t high = 0;

    bool operator==(const Key&) const = default;
  };

  /// The same non-empty `word` has another key when it is `marked`.
  static Key key_of(std::string_view word, bool marked) {
    const size_t size = word.size();
    const char* bytes = word.data();
    Key key;
    if (size > 15) {
      const XXH128_hash_t hash = XXH3_128bits(bytes, size);
      key = {hash.low64, hash.high64 | 16};
    } else if (size > 8) {
      key = {load<uint64_t>(bytes), (load<uint64_t>(bytes + size - 8) & ~uint64_t{0xFF}) | size};
    } else if (size >= 4) {
      key = {load<uint32_t>(bytes) << 32 | load<uint32_t>(bytes + size - 4), size};
    } else {
      key = {load<uint8_t>(bytes) << 16 | load<uint8_t>(bytes + size / 2) << 8 | load<uint8_t>(bytes + size - 1), size};
    }
    key.high ^= marked ? 32 : 0;
    return key;
  }

  /// Appends the ids of a word, if they are here.
  bool append(Key key, std::vector<int32_t>& ids) const {
    const Entry& entry = entries_[slot_of(key)];
    if (entry.key.high == 0) return false;
    const int32_t* found = entry.count <= entry.ids.size() ? entry.ids.data() : &overflow_[entry.ids[0]];
    for (uint32_t i = 0; i < entry.count; ++i) ids.push_back(found[i]);
    return true;
  }

  void insert(Key key, std::span<const int32_t> ids) {
    if (used_ * 2 >= entries_.size() || overflow_.size() + ids.size() > most_overflow) {
      entries_.assign(std::min(entries_.size() * 4, most_entries), Entry{});
      overflow_.clear();
      used_ = 0;
    }
    ++used_;
    Entry& entry = entries_[slot_of(key)];
    entry = {key, static_cast<uint32_t>(ids.size()), {static_cast<int32_t>(overflow_.size())}};
    if (ids.size() <= entry.ids.size()) {
      std::ranges::copy(ids, entry.ids.begin());
    } else {
      overflow_.insert(overflow_.end(), ids.begin(), ids.end());
    }
  }

 private:
  static constexpr size_t most_entries = size_t{1} << 18;
  static constexpr size_t most_overflow = size_t{1} << 20;

  struct alignas(32) Entry {
    Key key;
    uint32_t count = 0;
    std::array<int32_t, 3> ids{};  ///< if there are more, the first says where they are in `overflow_`
  };

  template <class Integer>
  static uint64_t load(const char* bytes) {
    Integer value;
    std::memcpy(&value, bytes, sizeof value);
    return value;
  }

  size_t slot_of(Key key) const {
    const uint64_t mixed = key.low * 0x9E3779B97F4A7C15ULL + key.high;
    for (size_t slot = (mixed ^ mixed >> 32) * 0xBF58476D1CE4E5B9ULL >> 40;; ++slot) {
      slot &= entries_.size() - 1;
      if (entries_[slot].key == key || entries_[slot].key.high == 0) return slot;
    }
  }

  std::vector<Entry> entries_ = std::vector<Entry>(256);
  std::vector<int32_t> overflow_;
  size_t used_ = 0;
};

}  // namespace trainer::text
