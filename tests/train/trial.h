#pragma once

#include <map>

#include "engine/engine.h"

namespace trainer::test {

/// All ranks of the test job.
const Ranks& world();

/// A small model whose sizes divide by little. `family` may also be "neox-serial".
Recipe small_recipe(const std::string& family);

/// Seeded sequences of uneven length, with several documents each and some tokens that are no targets.
std::vector<Sequence> sequences_for(const Recipe& recipe, int64_t count, uint64_t seed);

/// What a trial trains on. By default two steps, the second short; with privacy a large one, a short one and an empty
/// one.
struct Drill {
  std::vector<std::vector<Sequence>> steps;
  std::optional<SecretKey> secret = SecretKey{1, 2, 3};
  int64_t poisoned_token = -1;  ///< its embedding overflows the first norm
  std::optional<Backend> backend;
  bool blank_routers = false;  ///< all logits are equal, so that every token picks the first experts
};

/// What the steps and an evaluation leave behind, on the leader.
struct Outcome {
  std::vector<double> losses, norms;
  /// As SGD's momentum holds them: the last step's plus half of those before, each after clipping.
  std::map<std::string, std::vector<float>> gradients;
  std::map<std::string, std::vector<float>> weights;
};

Outcome run_on_layout(const Recipe& recipe, const Layout& layout, const Ranks& ranks, Pacing pacing = Pacing::threads,
                      Drill drill = {});

/// The first `count` ranks of the job, for those that are among them.
std::optional<Ranks> first_ranks(int count);

/// The largest difference within a tensor, relative to the largest value of that tensor, and its name.
std::pair<double, std::string> worst_difference(const std::map<std::string, std::vector<float>>& found,
                                                const std::map<std::string, std::vector<float>>& expected);

}  // namespace trainer::test
