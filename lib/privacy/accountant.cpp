#include "privacy/accountant.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace trainer {
namespace {

/// dp-accounting's spacing. Every grid is a part of that one, so no result is below that library's.
constexpr double finest_spacing = 1e-4;

double grid_below(double spacing) {
  return finest_spacing * std::exp2(std::floor(std::log2(std::max(spacing / finest_spacing, 1.0))));
}

/// The coarsest spacing that adds next to nothing to an epsilon of about this size. A grid adds at most spacing^2 / 4
/// to each step's variance, which raises epsilon in proportion to the steepness of log delta.
double spacing_for(double epsilon, int64_t steps, double delta) {
  const auto count = static_cast<double>(steps);
  const double tolerance = 1e-3 * (epsilon < 1000 ? 1 : epsilon);
  const double steepness = 1 - 2 * std::log(delta) / std::max(epsilon, finest_spacing);
  return grid_below(std::max(std::sqrt(8 * tolerance / (count * steepness)), 1e-3 * epsilon / count));
}

/// Without sampling, the steps are one Gaussian mechanism whose means lie `distance` deviations apart.
double gaussian_epsilon(double distance, double delta) {
  const auto delta_at = [&](double epsilon) {
    const double z = epsilon / distance;
    return normal_tail(z - distance / 2) - std::exp(std::min(epsilon, 700.0)) * normal_tail(z + distance / 2);
  };
  double low = 0;
  double high = delta_at(0) <= delta ? 0 : distance * (distance / 2 + 40);
  for (int i = 0; i < 64; ++i) {
    const double middle = (low + high) / 2;
    (delta_at(middle) <= delta ? high : low) = middle;
  }
  return high;
}

double six_digits(double value) { return std::stod(format_text("{:.6g}", value)); }

}  // namespace

double epsilon_after(Mechanism mechanism, int64_t steps, double delta) {
  // Delta may cover the chance that the record is drawn at all.
  if (static_cast<double>(steps) * mechanism.rate <= delta) return 0;
  if (mechanism.sigma < 1e-100) return INFINITY;
  if (mechanism.rate >= 1) return gaussian_epsilon(std::sqrt(static_cast<double>(steps)) / mechanism.sigma, delta);
  const StepLoss loss(mechanism, steps, delta);
  double finest = grid_below(4 * loss.range() / most_grid_points);
  double best = INFINITY;
  // A rough pass tells how fine the grid must be.
  for (double spacing = grid_below(loss.range() / 256);;) {
    const auto [remove, add] = loss.on_grid(spacing);
    const Composed removing = compose(remove, steps, delta, 0);
    const Composed either = compose(add, steps, delta, removing.epsilon);
    best = std::min(best, either.epsilon);
    if (!removing.is_tight || !either.is_tight) {
      if (spacing > loss.range()) return best;
      finest = spacing *= 2;
      continue;
    }
    const double wanted = std::max(finest, spacing_for(best, steps, delta));
    if (spacing <= wanted) return best;
    spacing = wanted;
  }
}

double least_noise(double rate, int64_t steps, double epsilon, double delta) {
  const auto suffices = [&](double sigma) { return epsilon_after({rate, sigma}, steps, delta) <= epsilon; };
  double high = 1;
  while (!suffices(high)) {
    high = six_digits(4 * high);
    if (high > 1e15) throw InputError("no noise reaches epsilon {} at delta {}; raise one of them", epsilon, delta);
  }
  double low = six_digits(high / (high > 1 ? 4 : 2));
  while (suffices(low)) {
    high = low;
    low = six_digits(low / 2);
    // A record that is drawn with a probability below delta needs no noise at all.
    if (high < 1e-9) return high;
  }
  while (true) {
    const double middle = six_digits((low + high) / 2);
    if (middle == low || middle == high) return high;
    (suffices(middle) ? high : low) = middle;
  }
}

int64_t most_steps(Mechanism mechanism, int64_t wanted, double epsilon, double delta) {
  const auto fits = [&](int64_t steps) { return epsilon_after(mechanism, steps, delta) <= epsilon; };
  int64_t low = 0;
  int64_t high = wanted;
  if (fits(wanted)) return wanted;
  while (high - low > 1) {
    // Few steps are the quicker to account for, so the search grows from below.
    const int64_t middle = std::min(2 * low + 1, (low + high) / 2);
    (fits(middle) ? low : high) = middle;
  }
  return low;
}

RunningEpsilon::RunningEpsilon(Mechanism mechanism, int64_t last_step, double delta)
    : mechanism_(mechanism), delta_(delta), known_{{0, 0}, {last_step, epsilon_after(mechanism, last_step, delta)}} {}

double RunningEpsilon::after(int64_t steps) {
  ensure(steps >= 0 && steps <= known_.rbegin()->first, "a step lies within its run");
  while (true) {
    const auto next = known_.lower_bound(steps);
    const auto [later, most] = *next;
    if (later == steps) return most;
    const auto [earlier, least] = *std::prev(next);
    if (most <= least + (least < 100 ? 0.005 : 0.01 * least)) return most;
    const int64_t middle = (earlier + later) / 2;
    known_[middle] = std::clamp(epsilon_after(mechanism_, middle, delta_), least, most);
  }
}

}  // namespace trainer
