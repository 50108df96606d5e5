// fp8 on every kind of layout. test_fp8.py holds one rank's gradients against PyTorch.

#include <catch2/catch_test_macros.hpp>

#include "planner/forecast.h"
#include "support/devices.h"
#include "train/trial.h"

namespace trainer {
namespace {

using Lifetime = Fp8Weights::Lifetime;

Recipe fp8_recipe(const std::string& family) {
  Recipe recipe = test::small_recipe(family);
  Architecture& model = recipe.architecture;
  model.hidden = 64;
  model.head_size = 32;
  model.mlp = 128;
  model.init_std = 0.08;
  recipe.type = DType::bf16;
  recipe.fp8 = true;
  return recipe;
}

std::vector<Recipe> fp8_recipes() {
  std::vector recipes{fp8_recipe("gptj"), fp8_recipe("neox"), fp8_recipe("qwen3"), fp8_recipe("gptj"),
                      fp8_recipe("gpt2")};
  recipes[1].tuning.dropout = 0.1;
  recipes[2].tuning.freeze = {"*embed*", "*layers.0.*", "*k_proj*", "*.1.mlp.down_proj*"};
  recipes[3].tuning.lora = {.rank = 2, .alpha = 1, .dropout = 0.1, .base = BaseStorage::nf4};
  return recipes;
}

/// The largest, over the tensors, of the difference's norm over the tensor's. Tensors count as no smaller than a tenth
/// of the whole gradient, since some are sums whose terms all but cancel.
double gradient_error(const test::Outcome& found, const test::Outcome& expected) {
  std::vector<std::pair<double, double>> squares;
  double whole = 0;
  for (const auto& [name, values] : expected.gradients) {
    const std::vector<float>& others = found.gradients.at(name);
    auto& [difference, size] = squares.emplace_back();
    for (size_t i = 0; i < values.size(); ++i) {
      difference += (others[i] - values[i]) * (others[i] - values[i]);
      size += values[i] * values[i];
    }
    whole += size;
  }
  double worst = 0;
  for (const auto& [difference, size] : squares)
    worst = std::isnan(difference) ? INFINITY : std::max(worst, std::sqrt(difference / std::max(size, whole / 100)));
  return worst;
}

/// On the leader.
std::optional<double> error_between(const Recipe& recipe, const Layout& layout, const Recipe& reference,
                                    const Layout& plain) {
  const auto one_step = [](const Recipe& of, const Layout& on) {
    const std::optional<Ranks> ranks = test::first_ranks(on.mesh.ranks());
    if (!ranks) return test::Outcome{};
    return test::run_on_layout(of, on, *ranks, Pacing::hold_compute, {{test::sequences_for(of, of.batch_size, 1)}});
  };
  if (layout.mesh.ranks() > test::world().size() || !test::device(1)->has_fp8()) return {};
  const test::Outcome found = one_step(recipe, layout);
  const test::Outcome expected = one_step(reference, plain);
  return test::world().leads() ? std::optional(gradient_error(found, expected)) : std::nullopt;
}

}  // namespace

TEST_CASE("fp8 gives fp32's gradients within its rounding, however the blocks are cut", "[fp8]") {
  for (const Recipe& recipe : fp8_recipes()) {
    Recipe exact = recipe;
    exact.type = DType::fp32;
    exact.fp8 = false;
    for (const Layout& layout : {Layout{}, Layout{.mesh = {1, 1, 1, 2}}, Layout{.unit = {UnitSize::Kind::sublayer}}}) {
      const std::optional<double> error = error_between(recipe, layout, exact, {});
      if (error) CHECK(std::clamp(*error, 0.03, 0.25) == *error);
    }
  }
}

// Scales are powers of two, so other micro-batches and pieces change only the rounding of the smallest values.
TEST_CASE("in fp8, every sharding, pipeline and micro-batch reproduces the plain run of its tensor degree", "[fp8]") {
  const Placement zero3{true, true};
  const std::vector<Layout> layouts{
      {.mesh = {1, 1, 2}, .micro_batch_size = 2},
      {.mesh = {1, 1, 3}, .placement = {true, false}, .micro_batch_size = 2},
      {.mesh = {1, 1, 1, 2}, .recompute = Recompute::light, .micro_batch_size = 3, .piece_tokens = 8},
      {.mesh = {2}, .micro_batch_size = 2, .fp8_weights = Lifetime::step},
      {.mesh = {2, 1, 2, 2}, .placement = zero3, .recompute = Recompute::full, .piece_tokens = 3},
  };
  for (const Recipe& recipe : fp8_recipes()) {
    for (const Layout& layout : layouts) {
      const Layout plain{.mesh = {.tensor = layout.mesh.tensor}, .micro_batch_size = recipe.batch_size};
      const std::optional<double> error = error_between(recipe, layout, recipe, plain);
      CAPTURE(&layout - layouts.data());
      if (error) CHECK(*error < (test::wants_gpu() ? 0.25 : 0.02));
    }
  }
}

TEST_CASE("in fp8, recomputing, offloading and keeping the cast weights change no bit", "[fp8]") {
  if (test::wants_gpu()) return;
  for (const int tensor : {1, 2}) {
    const std::optional<Ranks> ranks = test::first_ranks(tensor);
    for (const Recipe& recipe : ranks ? fp8_recipes() : std::vector<Recipe>{}) {
      const Layout plain{.mesh = {1, 1, 1, tensor}, .micro_batch_size = 4, .wave = 2, .piece_tokens = 26};
      std::vector layouts(3, plain);
      layouts[0].recompute = Recompute::light;
      layouts[0].fp8_weights = Lifetime::step;
      layouts[1].recompute = layouts[2].recompute = Recompute::full;
      layouts[2].placement = {.offload = Offload::all, .offloaded_units = 99};
      const test::Outcome expected = test::run_on_layout(recipe, plain, *ranks, Pacing::hold_all);
      for (const Layout& layout : layouts) {
        CAPTURE(tensor, &layout - layouts.data());
        const test::Outcome found = test::run_on_layout(recipe, layout, *ranks, Pacing::hold_all);
        if (ranks->leads()) CHECK(found.weights == expected.weights);
      }
    }
  }
}

TEST_CASE("weights are cast once for a wave, or once for a step", "[fp8]") {
  Recipe recipe = fp8_recipe("gptj");
  recipe.batch_size = 4;
  const Speeds a_byte_a_second{.gemms = INFINITY, .attention = INFINITY, .link = INFINITY};
  const auto bytes = [&](const Layout& layout) {
    return dry_run(RankPlan(recipe, layout, 0), DeviceKind::cpu, open_dry_mesh(0, {}), a_byte_a_second).seconds;
  };
  // A cast reads two bytes, and writes one for each way round.
  constexpr double weights = 3 * 64 * (4 * 128 + 2 * 128);
  CHECK(std::round((bytes({}) - bytes({.wave = 4})) / weights) == (4 - 1) * (3 + 3));
  CHECK(std::round((bytes({}) - bytes({.fp8_weights = Lifetime::step})) / weights) == 4 * (3 + 3) - 4);
}

}  // namespace trainer
