#include "train/narrator.h"

#include <chrono>
#include <cmath>
#include <utility>

#include "base/log.h"
#include "report/progress.h"
#include "train/results.h"

namespace trainer {

using Clock = std::chrono::steady_clock;

struct Narrator::Outlets {
  MetricsFile metrics;
  Progress progress;
  Clock::time_point last_end = Clock::now();

  void add(const StepMetrics& row) {
    metrics.add_step(row);
    if (const auto line = progress.add(row)) log::info("{}", *line);
  }
};

Narrator::Narrator(Session& session, const RunFolder& folder, const Course& course)
    : session_(session), folder_(folder) {
  session.ranks.together([&] {
    if (!session.ranks.leads()) return;
    outlets_ = std::make_unique<Outlets>(MetricsFile(folder.metrics(), course.steps_done()), Progress(course.steps));
  });
}

Narrator::~Narrator() = default;

void Narrator::step(int64_t step, double lr, const StepResult& result) {
  ensure(!session_.config.privacy, "a private run tells nothing of a step's result");
  const Clock::time_point end = Clock::now();
  const int64_t peak_memory = session_.ranks.largest({session_.device->peak_memory()}).front();
  if (!outlets_) return;
  StepMetrics row{.step = step,
                  .loss = result.loss(),
                  .grad_norm = result.state.gradient_norm,
                  .lr = lr,
                  .tokens = result.tokens,
                  .seconds = std::chrono::duration<double>(end - std::exchange(outlets_->last_end, end)).count(),
                  .peak_memory = peak_memory,
                  .skipped = result.state.skipped != 0};
  if (session_.recipe.type == DType::fp16) row.loss_scale = result.state.loss_scale;
  folder_.check_lock();
  outlets_->add(row);
}

void Narrator::private_step(int64_t step, double lr, double epsilon) {
  folder_.check_lock();
  if (outlets_) outlets_->add({.step = step, .lr = lr, .epsilon = epsilon});
}

void Narrator::evaluation(int64_t step, std::optional<double> loss) {
  if (!outlets_ || !loss) return;
  log::info("step {}  validation loss {:.4f}  perplexity {:.2f}", step, *loss, std::exp(*loss));
  if (step > 0 && std::isfinite(*loss)) outlets_->metrics.add_evaluation(step, *loss);
  outlets_->last_end = Clock::now();
}

void Narrator::sync() const { outlets_->metrics.sync(); }

void Narrator::end() {
  if (outlets_) sync();
}

void announce_result(const Session& session, const fs::path& result) {
  log::info("The {} is in {}.", result_name(session.config), result.string());
}

}  // namespace trainer
