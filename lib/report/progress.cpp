#include "report/progress.h"

#include "base/format.h"

#include "base/epsilon.h"
#include "base/sizes.h"
#include "base/terminal.h"

namespace trainer {

bool ends_part(int64_t step, int64_t steps, int64_t parts) {
  return step == steps || step % ceil_div(steps, parts) == 0;
}

void Progress::Sums::add(const StepMetrics& metrics, double kept) {
  steps = kept * steps + 1;
  skipped = kept * skipped + (metrics.skipped ? 1 : 0);
  tokens = kept * tokens + static_cast<double>(metrics.tokens);
  seconds = kept * seconds + metrics.seconds;
  loss = kept * loss + (metrics.skipped ? 0 : metrics.loss);
}

std::vector<std::string> Progress::fields(const StepMetrics& metrics, const Sums& sums,
                                          std::string_view speed_unit) const {
  if (metrics.epsilon) return {format_text("lr {:.3g}", metrics.lr), "epsilon " + format_epsilon(*metrics.epsilon)};
  const double taken = sums.steps - sums.skipped;
  const double speed = sums.tokens / sums.seconds;
  std::vector<std::string> fields{format_text("loss {:.4f}", taken > 0.5 ? sums.loss / taken : metrics.loss),
                                  format_text("{} {}", format_count(static_cast<int64_t>(speed)), speed_unit),
                                  facts_.utilisation(speed), format_bytes(metrics.peak_memory)};
  std::erase(fields, "");
  if (seen_ > 1 && metrics.step < facts_.steps) {
    const auto steps_left = static_cast<double>(facts_.steps - metrics.step);
    fields.push_back(format_duration(sums.seconds / sums.steps * steps_left) + " left");
  }
  return fields;
}

Progress::Update Progress::add(const StepMetrics& metrics, int columns) {
  const bool on_terminal = columns > 0;
  const bool is_first = ++seen_ == 1;
  since_line_.add(metrics, 1);
  // The first step warms up, and says little about the others.
  recent_.add(metrics, seen_ > 2 ? 0.9 : 0);
  seconds_since_bar_ += metrics.seconds;
  const auto is_due = [&](double waited, double pause, int64_t parts) {
    return is_first || metrics.step == facts_.steps ||
           (metrics.epsilon ? ends_part(metrics.step, facts_.steps, parts) : waited >= pause);
  };

  Update update;
  const std::string label = format_text("step {}/{}", metrics.step, facts_.steps);
  if (is_due(since_line_.seconds, on_terminal ? 60 : 3, on_terminal ? 10 : 100)) {
    update.line = label;
    for (const std::string& field : fields(metrics, since_line_, "tokens/s")) *update.line += "  " + field;
    if (since_line_.skipped > 0) *update.line += format_text("  {:.0f} skipped", since_line_.skipped);
    since_line_ = {};
  }
  if (on_terminal && is_due(seconds_since_bar_, 0.1, 10'000)) {
    const double fraction = static_cast<double>(metrics.step) / static_cast<double>(facts_.steps);
    update.bar = terminal::bar_line(label, 0, fraction, fields(metrics, recent_, "tok/s"), columns);
    seconds_since_bar_ = 0;
  }
  return update;
}

}  // namespace trainer
