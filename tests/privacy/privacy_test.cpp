#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <cmath>
#include <random>

#include "privacy/accountant.h"
#include "privacy/convolution.h"
#include "privacy/ledger.h"
#include "privacy/poisson.h"
#include "privacy/secret.h"

namespace trainer {
namespace {

const std::string key(32, 'k');

TEST_CASE("a cyclic power is repeated convolution") {
  std::mt19937 random(1);
  std::vector<double> masses(32);
  for (double& mass : masses) mass = std::uniform_real_distribution(0.0, 1.0 / 16)(random);
  std::vector<double> expected = masses;
  for (int count = 1; count <= 5; ++count) {
    const std::vector<double> found = cyclic_power(masses, count);
    std::vector<double> next(32);
    for (size_t i = 0; i < 32; ++i) {
      CHECK(std::abs(found[i] - expected[i]) < 1e-14);
      for (size_t j = 0; j < 32; ++j) next[(i + j) % 32] += expected[i] * masses[j];
    }
    expected = next;
  }
}

TEST_CASE("the running epsilon never falls, and stays just above each step's own") {
  const Mechanism mechanism{0.01, 2};
  RunningEpsilon running(mechanism, 1000, 1e-5);
  double before = 0;
  for (int64_t step = 1; step <= 1000; ++step) {
    const double now = running.after(step);
    REQUIRE(now >= before);
    before = now;
    if (step % 97 != 1) continue;
    const double own = epsilon_after(mechanism, step, 1e-5);
    CHECK(now >= own - 1e-3);
    CHECK(now <= own + 0.006);
  }
  CHECK(before == epsilon_after(mechanism, 1000, 1e-5));
}

TEST_CASE("the most steps are within the budget, and one more is not") {
  const Mechanism mechanism{0.05, 1};
  const int64_t steps = most_steps(mechanism, 1'000'000, 3, 1e-5);
  CHECK(epsilon_after(mechanism, steps, 1e-5) <= 3);
  CHECK(epsilon_after(mechanism, steps + 1, 1e-5) > 3);
  CHECK(most_steps(mechanism, 5, 3, 1e-5) == 5);
  CHECK(most_steps(mechanism, 5, 0.01, 1e-5) == 0);
}

TEST_CASE("a Poisson batch takes each record independently, so every subset has its probability") {
  constexpr int steps = 40'000;
  constexpr double rate = 0.3;
  const PoissonSampler sampler(5, rate, key);
  std::array<int, 32> counts{};
  for (int step = 0; step < steps; ++step) {
    unsigned subset = 0;
    for (const int64_t record : sampler.batch(step)) subset += 1U << record;
    ++counts.at(subset);
  }
  double chi_square = 0;
  for (unsigned subset = 0; subset < 32; ++subset) {
    const int taken = std::popcount(subset);
    const double expected = steps * std::pow(rate, taken) * std::pow(1 - rate, 5 - taken);
    chi_square += std::pow(counts[subset] - expected, 2) / expected;
  }
  CHECK(chi_square < 61);  // the 0.999 quantile, for 31 degrees of freedom
}

TEST_CASE("a batch of a trillion records is drawn without visiting them, and its size varies as Poisson's does") {
  const PoissonSampler sampler(1'000'000'000'000, 1e-10, key);
  double sum = 0;
  double squares = 0;
  for (int step = 0; step < 2000; ++step) {
    const std::vector<int64_t> batch = sampler.batch(step);
    REQUIRE(std::ranges::adjacent_find(batch, std::greater_equal{}) == batch.end());
    const double off = static_cast<double>(batch.size()) - 100;
    sum += off;
    squares += off * off;
  }
  CHECK(std::abs(sum / 2000) < 1);
  CHECK(std::abs(squares / 2000 - 100) < 12);
}

TEST_CASE("the key decides the batch, and no two keys are alike") {
  const auto draw = [](const std::string& with) { return PoissonSampler(200, 0.5, with).batch(3); };
  CHECK(draw(key) == draw(key));
  const std::vector<int64_t> first = draw(share_secret(Ranks()));
  CHECK(first != draw(share_secret(Ranks())));
  CHECK(PoissonSampler(3, 1, key).batch(0) == std::vector<int64_t>{0, 1, 2});
}

TEST_CASE("an epsilon is shown rounded up") {
  CHECK(format_epsilon(7.99991) == "8");
  CHECK(format_epsilon(2.46101) == "2.462");
  CHECK(format_epsilon(0.5) == "0.5");
  CHECK(format_epsilon(10.122) == "10.13");
}

}  // namespace
}  // namespace trainer
