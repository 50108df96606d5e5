#pragma once

#include <set>

#include "report/metrics.h"
#include "run/run.h"

namespace trainer {

/// Completes report.prompts with the likeliest tokens. Each token takes one evaluation step over all the text so far,
/// so it works on every layout, needs no memory on the device, and leaves training as it was.
class PromptSampler {
 public:
  /// A prompt that the run could not complete is a SettingError.
  PromptSampler(const Run& run, Engine& engine);

  /// Collective, on an engine with no unfinished step.
  std::vector<Sample> complete() const;

 private:
  using Tokens = std::vector<int32_t>;
  std::vector<Tokens> continuations(std::span<const Tokens> prompts) const;

  const Run& run_;
  Engine& engine_;
  std::vector<Tokens> prompts_;
  std::set<int64_t> ends_;
};

}  // namespace trainer
