#pragma once

#include <chrono>

#include "report/event_file.h"
#include "report/summary.h"

namespace trainer {

/// Names in an output folder. The samples and the facts are in the report folder.
constexpr const char* page_name = "report.html";
constexpr const char* report_folder_name = "report";
constexpr const char* samples_name = "samples.jsonl";
constexpr const char* facts_name = "facts.json";
constexpr const char* events_folder_name = "tensorboard";

/// Keeps a running job's metrics.jsonl and samples, and the event file and the page that follow from them. If one of
/// the last two cannot be written, that is a warning, and the run goes on without them.
class Journal {
 public:
  /// In a private run no clock decides what is written, or when.
  enum class Clocks { read, ignored };

  /// `run` has its name, config and facts. Whatever the files say of steps after `step` is dropped.
  Journal(const fs::path& metrics, RunSummary run, int64_t step, Clocks clocks);

  void add_step(const StepMetrics& metrics);
  void add_evaluation(int64_t step, std::optional<double> loss, const SourceLosses& by_source, const PairMetrics& pairs,
                      const std::vector<Sample>& samples);
  void refresh_page();
  /// Of the metrics and samples. Another thread may call this.
  void sync() const;

 private:
  double wall_time() const;
  bool page_is_older_than(std::chrono::seconds age) const;
  void add(const MetricsRow& row);
  void try_to_plot(const std::function<void()>& work);

  fs::path folder_;
  RunSummary run_;
  Clocks clocks_;
  MetricsFile metrics_, samples_;
  std::optional<EventFile> events_;
  bool plots_ = true;
  std::chrono::steady_clock::time_point refreshed_;
};

/// Adds what an output folder of any version holds to `run`.
void read_journal(const fs::path& metrics, RunSummary& run);

}  // namespace trainer
