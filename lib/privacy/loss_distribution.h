#pragma once

#include <array>
#include <cstdint>
#include <vector>

/// Privacy loss distributions on a grid, and their composition. Every approximation errs towards a larger epsilon.
namespace trainer {

/// A step takes each record with probability `rate`, and adds Gaussian noise of deviation `sigma` to a sum that one
/// record moves by at most 1.
struct Mechanism {
  double rate = 1;
  double sigma = 1;
};

/// The probability that a standard normal variable is above `z`.
double normal_tail(double z);

struct LossDistribution {
  double spacing = 0;
  int64_t first = 0;           ///< masses[i] is that of the loss (first + i) * spacing
  std::vector<double> masses;  ///< neither end is zero
  double infinite = 0;         ///< the mass of an infinite loss
};

/// One step's privacy loss, for a rate below 1.
class StepLoss {
 public:
  /// Tails that cannot matter to the `delta` of `steps` steps count as infinite.
  StepLoss(Mechanism mechanism, int64_t steps, double delta);

  /// From the least finite loss to the largest.
  double range() const { return highest_ - lowest_; }

  /// For removing a record, and for adding one.
  std::array<LossDistribution, 2> on_grid(double spacing) const;

 private:
  Mechanism mechanism_;
  double lowest_, highest_;
};

struct Composed {
  double epsilon = 0;
  bool is_tight = true;  ///< false for a Chernoff bound, which stands in where the sum spans too many points
};

constexpr int64_t most_grid_points = 1 << 21;

/// The epsilon of `steps` steps, or `at_least` if that is larger.
Composed compose(const LossDistribution& step, int64_t steps, double delta, double at_least);

}  // namespace trainer
