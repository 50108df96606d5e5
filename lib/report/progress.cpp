#include "report/progress.h"

#include <format>
#include <utility>

#include "base/sizes.h"

namespace trainer {

std::optional<std::string> Progress::add(const StepMetrics& metrics) {
  constexpr double seconds_between_lines = 3;
  if (metrics.epsilon) {
    if (std::exchange(has_spoken_, true) && metrics.step < last_step_ && metrics.step % ceil_div(last_step_, 100) != 0)
      return {};
    return std::format("step {}/{}  lr {:.3g}  epsilon {:.4g}", metrics.step, last_step_, metrics.lr, *metrics.epsilon);
  }
  ++sums_.steps;
  sums_.skipped += metrics.skipped ? 1 : 0;
  sums_.tokens += metrics.tokens;
  sums_.loss += metrics.skipped ? 0 : metrics.loss;
  sums_.seconds += metrics.seconds;
  const bool is_first = !std::exchange(has_spoken_, true);
  if (!is_first && metrics.step < last_step_ && sums_.seconds < seconds_between_lines) return {};

  const Sums sums = std::exchange(sums_, {});
  const auto taken = static_cast<double>(sums.steps - sums.skipped);
  std::string line = std::format("step {}/{}  loss {:.4f}  {} tokens/s  {}", metrics.step, last_step_,
                                 taken > 0 ? sums.loss / taken : metrics.loss,
                                 format_count(static_cast<int64_t>(static_cast<double>(sums.tokens) / sums.seconds)),
                                 format_bytes(metrics.peak_memory));
  // The first step warms up, and says little about the others.
  if (!is_first && metrics.step < last_step_) {
    const double steps_left = static_cast<double>(last_step_ - metrics.step);
    line += std::format("  {} left", format_duration(sums.seconds / static_cast<double>(sums.steps) * steps_left));
  }
  if (sums.skipped > 0) line += std::format("  {} skipped", sums.skipped);
  return line;
}

}  // namespace trainer
