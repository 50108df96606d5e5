#pragma once

#include <optional>

#include "base/files.h"

namespace trainer {

struct StepMetrics {
  int64_t step = 0;  ///< from 1
  double loss = 0;
  double grad_norm = 0;
  double lr = 0;
  int64_t tokens = 0;
  double seconds = 0;
  int64_t peak_memory = 0;
  std::optional<double> loss_scale;  ///< with fp16
  bool skipped = false;
  std::optional<double> epsilon;  ///< in a private run, which tells nothing else but `step` and `lr`
};

/// metrics.jsonl: one JSON object a line, each written whole as soon as it is known.
class MetricsFile {
 public:
  /// Keeps the rows up to `step`, from which the run goes on, and drops the rest.
  MetricsFile(const fs::path& path, int64_t step);

  void add_step(const StepMetrics& metrics);
  void add_evaluation(int64_t step, double loss);
  /// Another thread may call this.
  void sync() const { file_.sync(); }

 private:
  void append(const std::string& line);

  File file_;
  int64_t size_ = 0;
};

}  // namespace trainer
