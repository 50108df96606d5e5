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
};

/// metrics.jsonl: one JSON object a line, each written whole as soon as it is known.
class MetricsFile {
 public:
  explicit MetricsFile(const fs::path& path) : file_(path, File::Mode::create) {}

  void add_step(const StepMetrics& metrics);
  void add_evaluation(int64_t step, double loss);

 private:
  void append(const std::string& line);

  File file_;
  int64_t size_ = 0;
};

}  // namespace trainer
