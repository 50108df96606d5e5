#pragma once

#include <map>

#include "privacy/loss_distribution.h"

/// What steps of DP-SGD cost, for adding or removing one record. No epsilon here is below the true one.
namespace trainer {

/// Up to 100, it is within about 0.002 of dp-accounting's PLD accountant, and takes milliseconds.
double epsilon_after(Mechanism mechanism, int64_t steps, double delta);

/// The least noise multiplier, of six digits, at which the steps cost at most `epsilon`.
double least_noise(double rate, int64_t steps, double epsilon, double delta);

/// The most steps, up to `wanted`, that cost at most `epsilon`.
int64_t most_steps(Mechanism mechanism, int64_t wanted, double epsilon, double delta);

/// Epsilon after each step of a run, at a cost that does not grow with the run's length: where steps differ by less
/// than 0.005 (1% above 100), they share the value of the last of them. The values never fall.
class RunningEpsilon {
 public:
  RunningEpsilon(Mechanism mechanism, int64_t last_step, double delta);

  double after(int64_t steps);

 private:
  Mechanism mechanism_;
  double delta_;
  std::map<int64_t, double> known_;
};

}  // namespace trainer
