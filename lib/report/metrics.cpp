#include "report/metrics.h"

#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>

namespace trainer {

MetricsFile::MetricsFile(const fs::path& path, int64_t step) : file_(path, File::Mode::write) {
  std::ifstream lines(path);
  // A line that the end of the file cuts off was being written when the run died.
  for (std::string line; std::getline(lines, line) && !lines.eof();) {
    const auto row = nlohmann::json::parse(line, nullptr, false);
    if (row.contains("step") ? row["step"] > step : step == 0) break;
    size_ += std::ssize(line) + 1;
  }
  fs::resize_file(path, size_);
}

void MetricsFile::add_step(const StepMetrics& metrics) {
  if (metrics.epsilon) {
    return append(
        nlohmann::ordered_json{{"step", metrics.step}, {"lr", metrics.lr}, {"epsilon", *metrics.epsilon}}.dump() +
        '\n');
  }
  nlohmann::ordered_json row{{"step", metrics.step},
                             {"loss", metrics.loss},
                             {"grad_norm", metrics.grad_norm},
                             {"lr", metrics.lr},
                             {"tokens", metrics.tokens},
                             {"step_seconds", metrics.seconds},
                             {"tokens_per_second", static_cast<double>(metrics.tokens) / metrics.seconds},
                             {"peak_memory_bytes", metrics.peak_memory}};
  if (metrics.loss_scale) row["loss_scale"] = *metrics.loss_scale;
  if (metrics.skipped) row["skipped"] = true;
  append(row.dump() + '\n');
}

void MetricsFile::add_evaluation(int64_t step, double loss) {
  append(nlohmann::ordered_json{{"step", step}, {"eval_loss", loss}, {"eval_perplexity", std::exp(loss)}}.dump() +
         '\n');
}

void MetricsFile::append(const std::string& line) {
  file_.write(size_, line.data(), std::ssize(line));
  size_ += std::ssize(line);
}

}  // namespace trainer
