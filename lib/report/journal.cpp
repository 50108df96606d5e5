#include "report/journal.h"

#include "base/error.h"
#include "base/log.h"
#include "report/page.h"
#include "report/progress.h"

namespace trainer {
namespace {

using namespace std::chrono_literals;

fs::path samples_path(const fs::path& run) { return run / report_folder_name / samples_name; }
fs::path facts_path(const fs::path& run) { return run / report_folder_name / facts_name; }

MetricsFile open_samples(const fs::path& run, int64_t step) {
  fs::create_directory(run / report_folder_name);
  return {samples_path(run), step};
}

void read_rows(const fs::path& metrics, const std::function<void(const MetricsRow&)>& visit) {
  read_metrics(metrics, visit);
  if (const fs::path samples = samples_path(metrics.parent_path()); fs::exists(samples)) read_metrics(samples, visit);
}

}  // namespace

Journal::Journal(const fs::path& metrics, RunSummary run, int64_t step, Clocks clocks)
    : folder_(metrics.parent_path()),
      run_(std::move(run)),
      clocks_(clocks),
      metrics_(metrics, step),
      samples_(open_samples(folder_, step)) {
  // The events are written anew, so that they are those of the metrics however the last job ended.
  try_to_plot([&] {
    if (const fs::path page = folder_ / page_name; is_foreign_page(page)) {
      throw Error("{} is not the trainer's, so it stays as it is", page.string());
    }
    write_facts(facts_path(folder_), run_.facts);
    const double start = wall_time() - metrics_.earlier_seconds();
    events_.emplace(folder_ / events_folder_name, start);
    read_rows(metrics, [&](const MetricsRow& row) {
      run_.add(row);
      events_->add(row, start + run_.seconds);
    });
    events_->flush();
  });
  refresh_page();
}

double Journal::wall_time() const {
  if (clocks_ == Clocks::ignored) return 0;
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

bool Journal::page_is_older_than(std::chrono::seconds age) const {
  return std::chrono::steady_clock::now() - refreshed_ >= age;
}

void Journal::try_to_plot(const std::function<void()>& work) try {
  if (plots_) work();
} catch (const std::runtime_error& error) {
  log::warning("{}. The run goes on without plots; `trainer report` makes them from its metrics.", error.what());
  plots_ = false;
}

void Journal::add(const MetricsRow& row) {
  try_to_plot([&] {
    run_.add(row);
    events_->add(row, wall_time());
    events_->flush();
  });
}

void Journal::add_step(const StepMetrics& metrics) {
  add(metrics_.add_step(metrics));
  if (clocks_ == Clocks::read ? page_is_older_than(10s) : ends_part(metrics.step, run_.facts.steps, 100))
    refresh_page();
}

void Journal::add_evaluation(int64_t step, std::optional<double> loss, const SourceLosses& by_source,
                             const PairMetrics& pairs, const std::vector<Sample>& samples) {
  if (loss) add(metrics_.add_evaluation(step, *loss, by_source, pairs));
  for (const Sample& sample : samples) add(samples_.add_sample(step, sample));
  if (clocks_ == Clocks::ignored || page_is_older_than(1s)) refresh_page();
}

void Journal::refresh_page() {
  try_to_plot([&] { write_atomically(folder_ / page_name, report_page({&run_, 1})); });
  refreshed_ = std::chrono::steady_clock::now();
}

void Journal::sync() const {
  metrics_.sync();
  samples_.sync();
}

void read_journal(const fs::path& metrics, RunSummary& run) {
  run.facts = read_facts(facts_path(metrics.parent_path()));
  read_rows(metrics, [&](const MetricsRow& row) { run.add(row); });
}

}  // namespace trainer
