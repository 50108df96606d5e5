#pragma once

#include "report/metrics.h"

namespace trainer {

/// Turns steps into lines for the log: the first, the last, and one every few seconds between them.
class Progress {
 public:
  explicit Progress(int64_t last_step) : last_step_(last_step) {}

  /// A line if one is due. Its loss and speed are over the steps since the line before.
  std::optional<std::string> add(const StepMetrics& metrics);

 private:
  struct Sums {
    int64_t steps = 0;
    int64_t skipped = 0;
    int64_t tokens = 0;
    double loss = 0;  ///< of the steps that were not skipped
    double seconds = 0;
  };

  int64_t last_step_;
  bool has_spoken_ = false;
  Sums sums_;
};

}  // namespace trainer
