#include "privacy/poisson.h"

#include <sodium.h>

#include <array>
#include <cmath>

#include "base/error.h"

namespace trainer {

PoissonSampler::PoissonSampler(int64_t records, double rate, std::string key)
    : records_(records), rate_(rate), key_(std::move(key)) {
  ensure(key_.size() == crypto_stream_chacha20_KEYBYTES && rate > 0 && rate <= 1, "a sampler has a key and a rate");
}

// The gaps between the records that are taken are geometric.
std::vector<int64_t> PoissonSampler::batch(int64_t step) const {
  const auto* key = reinterpret_cast<const unsigned char*>(key_.data());
  const auto* nonce = reinterpret_cast<const unsigned char*>(&step);
  const double log_miss = std::log1p(-rate_);
  std::vector<int64_t> taken;
  for (int64_t block = 0, next = 0;; ++block) {
    std::array<uint64_t, 8> words{};
    auto* bytes = reinterpret_cast<unsigned char*>(words.data());
    crypto_stream_chacha20_xor_ic(bytes, bytes, sizeof words, nonce, block, key);
    for (const uint64_t word : words) {
      const double uniform = static_cast<double>((word >> 11) + 1) * 0x1p-53;
      const double gap = std::log(uniform) / log_miss;
      if (gap >= static_cast<double>(records_ - next)) return taken;
      next += static_cast<int64_t>(gap);
      taken.push_back(next++);
    }
  }
}

}  // namespace trainer
