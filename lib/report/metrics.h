#pragma once

#include <array>
#include <functional>
#include <optional>
#include <vector>

#include "base/files.h"

namespace trainer {

/// Means over preference pairs, by their keys among `measures`. Reward accuracy comes first, and then the margin.
using PairMetrics = std::vector<std::pair<std::string, double>>;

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
  struct Experts {
    double router_loss, busiest, unused;
  };
  std::optional<Experts> experts;
  PairMetrics pairs;
};

/// The model's completion of one of report.prompts.
struct Sample {
  int64_t number = 0;  ///< of the prompt, from 1
  std::string prompt, completion;
};

/// The validation loss on each source, by its name. Empty where there is only one.
using SourceLosses = std::vector<std::pair<std::string, double>>;

/// A figure that is plotted: its key in metrics.jsonl, and its tag in TensorBoard.
struct Measure {
  std::string_view key, tag;
};

constexpr std::array measures{
    Measure{"loss", "train/loss"},
    Measure{"grad_norm", "train/grad_norm"},
    Measure{"lr", "train/learning_rate"},
    Measure{"loss_scale", "train/loss_scale"},
    Measure{"eval_loss", "eval/loss"},
    Measure{"eval_perplexity", "eval/perplexity"},
    Measure{"tokens_per_second", "speed/tokens_per_second"},
    Measure{"peak_memory_bytes", "memory/peak_bytes"},
    Measure{"router_loss", "experts/router_loss"},
    Measure{"busiest_expert", "experts/busiest"},
    Measure{"unused_experts", "experts/unused"},
    Measure{"epsilon", "privacy/epsilon"},
    Measure{"reward_accuracy", "train/rewards/accuracies"},
    Measure{"reward_margin", "train/rewards/margins"},
    Measure{"chosen_reward", "train/rewards/chosen"},
    Measure{"rejected_reward", "train/rewards/rejected"},
    Measure{"chosen_logp", "train/logps/chosen"},
    Measure{"rejected_logp", "train/logps/rejected"},
    Measure{"eval_reward_accuracy", "eval/rewards/accuracies"},
    Measure{"eval_reward_margin", "eval/rewards/margins"},
    Measure{"eval_chosen_reward", "eval/rewards/chosen"},
    Measure{"eval_rejected_reward", "eval/rewards/rejected"},
    Measure{"eval_chosen_logp", "eval/logps/chosen"},
    Measure{"eval_rejected_logp", "eval/logps/rejected"},
};

/// A line of a MetricsFile, as it is read back.
struct MetricsRow {
  int64_t step = 0;
  std::array<std::optional<double>, measures.size()> values;  ///< those that it has, and that are finite
  double tokens = 0;
  double seconds = 0;
  bool skipped = false;
  std::optional<Sample> sample;
  SourceLosses source_losses;
};

/// metrics.jsonl or samples.jsonl: one JSON object a line, each written whole as soon as it is known.
class MetricsFile {
 public:
  /// Keeps the rows up to `step`, from which the run goes on, and drops the rest.
  MetricsFile(const fs::path& path, int64_t step);

  /// The time that the kept steps took.
  double earlier_seconds() const { return earlier_seconds_; }

  MetricsRow add_step(const StepMetrics& metrics);
  MetricsRow add_evaluation(int64_t step, double loss, const SourceLosses& by_source, const PairMetrics& pairs);
  MetricsRow add_sample(int64_t step, const Sample& sample);
  /// Another thread may call this.
  void sync() const { file_.sync(); }

 private:
  MetricsRow append(const std::string& object);

  File file_;
  int64_t size_ = 0;
  double earlier_seconds_ = 0;
};

/// Visits the rows of a file that may still be growing. Lines that are no rows are passed over, with a warning.
void read_metrics(const fs::path& path, const std::function<void(const MetricsRow&)>& visit);

}  // namespace trainer
