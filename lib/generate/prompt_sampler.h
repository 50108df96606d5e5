#pragma once

#include "generate/decoding.h"
#include "report/metrics.h"
#include "run/run.h"

namespace trainer {

/// Completes report.prompts with the likeliest tokens, in batches. It works on every layout, allocates no
/// memory on the device, and leaves training as it was.
class PromptSampler {
 public:
  /// A prompt that the run could not complete is a SettingError.
  PromptSampler(const Run& run, Engine& engine);

  /// Collective, on an engine with no unfinished step.
  std::vector<Sample> complete() const;

 private:
  const Run& run_;
  Engine& engine_;
  std::vector<Prompt> prompts_;
  std::set<int64_t> ends_;
};

}  // namespace trainer
