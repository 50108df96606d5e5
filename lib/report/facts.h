#pragma once

#include "base/files.h"

namespace trainer {

/// What is known of a run before its first step, beside its config. A zero stands for what was not recorded.
struct RunFacts {
  int64_t steps = 0;
  int64_t ranks = 0;
  std::string device;
  int64_t planned_memory = 0;
  double flops_per_token = 0;
  double peak_flops = 0;  ///< of all ranks together; only a known GPU has one

  /// "43% MFU", or "152 GFLOP/s" where no peak is known. Empty if nothing is.
  std::string utilisation(double tokens_per_second) const;
};

void write_facts(const fs::path& path, const RunFacts& facts);

/// A file that is missing or damaged records nothing.
RunFacts read_facts(const fs::path& path);

}  // namespace trainer
