#include "train/divergence.h"

#include <algorithm>
#include <cmath>

namespace trainer {

double loss_limit(double start, int64_t vocabulary) {
  // A model of few tokens that has only learnt its data by heart stays below this.
  constexpr double least = 20;
  return std::max({least, 3 * std::log(static_cast<double>(vocabulary)), std::isfinite(start) ? 3 * start : 0});
}

double sample_loss(const Run& run, Engine& engine, const Batches& batches) {
  constexpr size_t most_sequences = 8;
  std::vector<Sequence> batch = (run.config.privacy ? made_up_batches(run.recipe) : batches)(0);
  batch.resize(std::min(batch.size(), most_sequences));
  engine.evaluate(batch);
  return engine.finish().loss();
}

std::string lower_rate_advice(const RunConfig& config) {
  const OptimizerConfig& optimizer = config.optimizer;
  const double rate = std::min(optimizer.lr / 10, optimizer.name == OptimizerKind::adamw ? 1e-4 : 1e-2);
  std::string flags = format_text("--restart --set optimizer.lr={:.3g}", rate);
  if (optimizer.min_lr > 0)
    flags += format_text(" --set optimizer.min_lr={:.3g}", optimizer.min_lr / optimizer.lr * rate);
  return "to start again with a lower learning rate, add to the same command: " + flags;
}

std::string wider_type_advice(const Run& run) {
  const char* type = run.hardware.has_bf16 ? "bf16" : "fp32";
  std::string flags = format_text("--restart --set train.precision={}", type);
  if (run.config.parallel.reduce_dtype == Precision::fp16) flags += " --set parallel.reduce_dtype=fp32";
  return format_text("to start again in {}, add to the same command: {}", type, flags);
}

}  // namespace trainer
