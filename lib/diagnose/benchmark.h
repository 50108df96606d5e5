#pragma once

#include "run/run.h"

/// The short runs of `trainer compare`. They save nothing.
namespace trainer {

struct BenchmarkOptions {
  static constexpr int64_t warmup_steps = 2;  ///< before those that are timed
  int64_t timed_steps = 5;
  bool made_up_data = false;  ///< random records of full length; the config's data is then never opened
  bool profiles = false;      ///< one more step, after those that are timed
};

struct BenchmarkResult {
  enum class Status { ok, does_not_fit, refused };
  Status status = Status::ok;
  std::string reason;                         ///< if it did not run
  std::string layout;                         ///< as `trainer plan` words it
  std::map<std::string, std::string> chosen;  ///< the values of keys that the config left open
  int64_t planned_memory = 0;                 ///< of the rank that needs the most; also if it does not fit
  int64_t peak_memory = 0;
  double step_seconds = 0;
  double tokens_per_second = 0;
  std::optional<double> loss;  ///< of the last step, which is that step of the whole run; none on made-up data
  std::string profile;         ///< its tables
};

/// Downloads and tokenizes what `benchmark` reads, so that this work is in no benchmark's peak memory.
void fill_caches(const RunConfig& config, const BenchmarkOptions& options);

/// Takes the first steps of the config's run, in a process that has done nothing else. Collective; the result is the
/// leader's. A config with a privacy section always gets made-up data.
BenchmarkResult benchmark(Worker& worker, const RunConfig& requested, const BenchmarkOptions& options);

}  // namespace trainer
