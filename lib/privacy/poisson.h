#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace trainer {

/// Which records each step takes: every one independently, at the same rate. The draws come from ChaCha20, and the
/// guarantee needs them to stay unknown: the key is never saved or shown. Samplers with the same key agree.
class PoissonSampler {
 public:
  /// `key` is from `share_secret`.
  PoissonSampler(int64_t records, double rate, std::string key);

  /// In rising order, and perhaps none. The time grows with their number, not with that of all records.
  std::vector<int64_t> batch(int64_t step) const;

 private:
  int64_t records_;
  double rate_;
  std::string key_;
};

}  // namespace trainer
