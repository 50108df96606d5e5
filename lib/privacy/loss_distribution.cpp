#include "privacy/loss_distribution.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <ranges>

#include "base/sizes.h"
#include "privacy/convolution.h"

namespace trainer {
namespace {

/// The share of delta that each dropped tail is charged.
constexpr double slack = 1e-6;
constexpr double largest_exponent = 700;

/// A standard normal's mass between two points, taken from the nearer tail so that it keeps its precision.
double normal_mass(double from, double to) {
  return from > 0 ? normal_tail(from) - normal_tail(to) : normal_tail(-to) - normal_tail(-from);
}

void trim(LossDistribution& loss) {
  while (loss.masses.back() == 0) loss.masses.pop_back();
  const auto start = std::ranges::find_if(loss.masses, [](double mass) { return mass > 0; });
  loss.first += start - loss.masses.begin();
  loss.masses.erase(loss.masses.begin(), start);
}

/// The orders at which Chernoff bounds are tried, per grid point: 16, and on down by factors of the root of two.
constexpr int order_count = 56;
using PerOrder = std::array<double, order_count>;

double order(int index) { return std::exp2(4 - index / 2.0); }

/// log E exp(t X) at each order t, where X adds `steps` draws of points that rise by one to `last`.
PerOrder log_moments(const auto& masses, int64_t last, double steps) {
  PerOrder decays{};
  PerOrder sums{};
  for (int i = 0; i < order_count; ++i) decays[i] = std::exp(-order(i));
  for (const double mass : masses) {
    for (int i = 0; i < order_count; ++i) sums[i] = sums[i] * decays[i] + mass;
  }
  for (int i = 0; i < order_count; ++i) sums[i] = steps * (std::log(sums[i]) + order(i) * static_cast<double>(last));
  return sums;
}

/// The masses times exp(tilt * point), scaled to sum to 1 and wound round `size` points; and the log of their sum.
std::pair<std::vector<double>, double> tilted(const LossDistribution& step, double tilt, double log_guess,
                                              int64_t size) {
  std::vector<double> masses(size);
  double sum = 0;
  for (int64_t point = step.first; const double mass : step.masses) {
    const double weighed = std::exp(std::log(mass) + tilt * static_cast<double>(point) - log_guess);
    masses[point++ & (size - 1)] += weighed;
    sum += weighed;
  }
  for (double& mass : masses) mass /= sum;
  return {std::move(masses), log_guess + std::log(sum)};
}

/// The least epsilon, not below zero or `points`, at which E max(0, 1 - exp(epsilon - loss)) is at most `delta`.
double solve(const auto& mass_at, Range points, double spacing, double delta) {
  const double decay = std::exp(-spacing);
  const int64_t lowest = std::max<int64_t>(points.begin, 0);
  double above = 0;
  double discounted = 0;
  for (int64_t point = points.end - 1; point > lowest; --point) {
    const double mass = mass_at(point);
    above += mass;
    discounted = discounted * decay + mass;
    if (above - discounted * decay <= delta) continue;
    return static_cast<double>(point) * spacing + std::clamp(std::log((above - delta) / discounted), -spacing, 0.0);
  }
  return static_cast<double>(lowest) * spacing;
}

}  // namespace

double normal_tail(double z) { return std::erfc(z / std::numbers::sqrt2) / 2; }

// In units of the deviation, the output z is N(0, 1) without the record, and with it N(1 / sigma, 1) at the given rate.
// The loss of removing the record is log(1 - rate + rate exp(z / sigma - 1 / (2 sigma^2))).
StepLoss::StepLoss(Mechanism mechanism, int64_t steps, double delta) : mechanism_(mechanism) {
  const auto [rate, sigma] = mechanism;
  const auto loss_at = [&](double z) {
    const double exponent = (z - 0.5 / sigma) / sigma;
    return exponent < largest_exponent ? std::log1p(rate * std::expm1(exponent)) : exponent + std::log(rate);
  };
  const double far = std::sqrt(2 * (std::log(static_cast<double>(steps) / slack) - std::log(delta)));
  lowest_ = loss_at(-far);
  highest_ = loss_at(far + 1 / sigma);
}

// The mass between two points is split between them so that both distributions keep theirs ("connecting the dots",
// Doroshenko et al., 2022). The true pair is a post-processing of the result, in either direction.
std::array<LossDistribution, 2> StepLoss::on_grid(double spacing) const {
  const auto [rate, sigma] = mechanism_;
  const auto output_at = [&](double loss) {
    const double exponent =
        loss < largest_exponent / 2 ? std::log1p(std::max(-1.0, std::expm1(loss) / rate)) : loss - std::log(rate);
    return exponent * sigma + 0.5 / sigma;
  };
  const auto first = static_cast<int64_t>(std::ceil(lowest_ / spacing)) - 1;
  const auto last = static_cast<int64_t>(highest_ / spacing * (1 + 1e-12)) + 1;
  LossDistribution remove{spacing, first, std::vector<double>(last - first + 1)};
  LossDistribution add{spacing, -last, remove.masses};
  double from = output_at(static_cast<double>(first) * spacing);
  add.infinite = normal_tail(-from);
  remove.masses[0] = add.infinite;
  for (int64_t point = first; point < last; ++point) {
    const double loss = static_cast<double>(point) * spacing;
    const double next = static_cast<double>(point + 1) * spacing;
    const double to = output_at(next);
    const double without = normal_mass(from, to);
    const double taken = rate * normal_mass(from - 1 / sigma, to - 1 / sigma);
    const double with = (1 - rate) * without + taken;
    const double excess = taken - (std::expm1(std::min(loss, largest_exponent)) + rate) * without;
    const double raised = std::clamp(excess / -std::expm1(-spacing), 0.0, std::max(with, 0.0));
    const double raised_without = std::min(raised * std::exp(-next), without);
    remove.masses[point - first] += std::max(with - raised, 0.0);
    remove.masses[point - first + 1] = raised;
    add.masses[last - point] += without - raised_without;
    add.masses[last - point - 1] = std::max(raised_without, 0.0);
    from = to;
  }
  remove.infinite = normal_tail(from - 1 / sigma);
  add.masses[0] += normal_tail(from);
  trim(remove);
  trim(add);
  return {std::move(remove), std::move(add)};
}

// The sum is found by a cyclic convolution, of masses that are tilted towards the tail that decides delta, so that the
// transform's rounding stays small beside that tail. What winds round only adds mass; what lies above is charged.
Composed compose(const LossDistribution& step, int64_t steps, double delta, double at_least) {
  const auto count = static_cast<double>(steps);
  const double log_slack = std::log(delta) + std::log(slack);
  const double room = delta * (1 - slack) - count * step.infinite;
  if (room <= 0) return {INFINITY};
  const PerOrder upward = log_moments(step.masses, step.first + std::ssize(step.masses) - 1, count);

  double bound = INFINITY;
  int best = 0;
  for (int i = 0; i + 2 < order_count; ++i) {
    const double lambda = order(i) / step.spacing;
    const double epsilon = (upward[i] - std::log(room) - std::log1p(lambda)) / lambda - std::log1p(1 / lambda);
    if (epsilon < bound) std::tie(bound, best) = std::pair(epsilon, i);
  }
  if (bound <= at_least) return {at_least};

  // At the best order itself, a heavy tail would call for a far wider window.
  const int chosen = best + 2;
  const double tilt = order(chosen);
  const PerOrder downward = log_moments(std::views::reverse(step.masses), -step.first, count);
  double low = -INFINITY;
  double high = INFINITY;
  for (int i = 0; i < order_count; ++i) low = std::max(low, (log_slack - downward[i]) / order(i));
  for (int i = 0; i < chosen; ++i) {
    high = std::min(high, (upward[i] - tilt * std::max(low, 0.0) - log_slack) / (order(i) - tilt));
  }
  if (high - low + 4 > most_grid_points) return {bound, false};

  const auto size = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(std::max(high - low, 0.0) + 4)));
  const auto [masses, log_sum] = tilted(step, tilt, upward[chosen] / count, size);
  const std::vector<double> sums = cyclic_power(masses, steps);
  const auto mass_at = [&](int64_t point) {
    const double untilt = std::exp(std::min(count * log_sum - tilt * static_cast<double>(point), largest_exponent));
    return std::abs(sums[point & (size - 1)]) * untilt;
  };
  const double epsilon = solve(mass_at, Range{0, size}.shifted(static_cast<int64_t>(low) - 1), step.spacing, room);
  return {std::clamp(epsilon, at_least, bound)};
}

}  // namespace trainer
