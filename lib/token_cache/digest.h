#pragma once

#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "base/format.h"

namespace trainer {

/// A 128-bit hash of a series of values. Not cryptographic.
class Digest {
 public:
  Digest() { XXH3_128bits_reset(&state_); }

  /// The result does not depend on how a run of values is divided between calls.
  template <class T>
  Digest& add_run(std::span<const T> values) {
    XXH3_128bits_update(&state_, values.data(), values.size_bytes());
    return *this;
  }

  Digest& add(int64_t value) { return add_run<int64_t>({&value, 1}); }
  Digest& add(std::string_view text) { return add(std::ssize(text)).add_run<char>(text); }

  /// 64 bits of the hash. The next value starts a new series.
  uint64_t take_short() {
    const uint64_t hash = XXH3_128bits_digest(&state_).low64;
    XXH3_128bits_reset(&state_);
    return hash;
  }

  /// 32 hexadecimal digits.
  std::string hex() const {
    const XXH128_hash_t hash = XXH3_128bits_digest(&state_);
    return format_text("{:016x}{:016x}", hash.high64, hash.low64);
  }

 private:
  XXH3_state_t state_{};
};

}  // namespace trainer
