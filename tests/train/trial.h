#pragma once

#include <map>

#include "train/engine.h"

namespace trainer::test {

/// All ranks of the test job.
const Ranks& world();

/// A small model whose sizes divide by little. `family` may also be "neox-serial".
Recipe small_recipe(const std::string& family);

/// Seeded sequences of uneven length, with several documents each and some tokens that are no targets.
std::vector<Sequence> sequences_for(const Recipe& recipe, int64_t count, uint64_t seed);

/// What two steps and an evaluation leave behind, on the leader. The second step has fewer sequences than the first.
struct Outcome {
  std::vector<double> losses, norms;
  /// As SGD's momentum holds them: the second step's plus half of the first's, each after clipping.
  std::map<std::string, std::vector<float>> gradients;
  std::map<std::string, std::vector<float>> weights;
};

Outcome run_trial(const Recipe& recipe, const Layout& layout, const Ranks& ranks, Pacing pacing = Pacing::threads);

/// The largest difference within a tensor, relative to the largest value of that tensor, and its name.
std::pair<double, std::string> worst_difference(const std::map<std::string, std::vector<float>>& found,
                                                const std::map<std::string, std::vector<float>>& expected);

}  // namespace trainer::test
