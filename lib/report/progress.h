#pragma once

#include <vector>

#include "report/facts.h"
#include "report/metrics.h"

namespace trainer {

/// Turns steps into lines for the log, and into a bar. In a private run both depend on the steps' numbers alone.
class Progress {
 public:
  explicit Progress(RunFacts facts) : facts_(std::move(facts)) {}

  struct Update {
    /// For the first step, the last, and now and then between them; its figures are over the steps since the last.
    std::optional<std::string> line;
    /// Its figures are over the latest steps.
    std::optional<std::string> bar;
  };
  /// What is due after this step, on a terminal of `columns`; 0 stands for a log file.
  Update add(const StepMetrics& metrics, int columns);

 private:
  struct Sums {
    double steps = 0, skipped = 0, tokens = 0, seconds = 0;
    double loss = 0;  ///< of the steps that were not skipped

    /// What was there before counts `kept` times.
    void add(const StepMetrics& metrics, double kept);
  };

  std::vector<std::string> fields(const StepMetrics& metrics, const Sums& sums, std::string_view speed_unit) const;

  RunFacts facts_;
  int64_t seen_ = 0;
  Sums since_line_, recent_;
  double seconds_since_bar_ = 0;
};

/// Whether `step` ends one of up to `parts` equal parts of a run of `steps`.
bool ends_part(int64_t step, int64_t steps, int64_t parts);

}  // namespace trainer
