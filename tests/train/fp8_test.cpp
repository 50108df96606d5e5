// fp8 on every kind of layout. test_fp8.py holds one rank's gradients against PyTorch.

#include <catch2/catch_test_macros.hpp>

#include "support/devices.h"
#include "train/fast_paths.h"
#include "train/forecast.h"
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
  model.init_std = 0.05;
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

test::Outcome one_step(const Recipe& recipe, const Layout& layout, const Ranks& ranks = {},
                       Pacing pacing = Pacing::hold_all) {
  return test::run_trial(recipe, layout, ranks, pacing, {{test::sequences_for(recipe, recipe.batch_size, 1)}});
}

/// The largest, over the matrices, of the norm of the difference over the norm.
double gradient_error(const test::Outcome& found, const test::Outcome& expected) {
  double worst = 0;
  for (const auto& [name, values] : expected.gradients) {
    if (name.find("bias") != std::string::npos) continue;
    const std::vector<float>& others = found.gradients.at(name);
    double difference = 0;
    double size = 0;
    for (size_t i = 0; i < values.size(); ++i) {
      difference += (others[i] - values[i]) * (others[i] - values[i]);
      size += values[i] * values[i];
    }
    worst = std::isnan(difference) ? INFINITY : std::max(worst, std::sqrt(difference / size));
  }
  return worst;
}

}  // namespace

TEST_CASE("fp8 gives fp32's gradients on every kind of layout, within its rounding", "[fp8]") {
  if (!test::device(1)->has_fp8()) return;
  const Placement zero3{true, true};
  const std::vector<Layout> layouts{
      {.mesh = {1, 1, 2}, .placement = {true, false}, .unit = {UnitSize::Kind::sublayer}, .micro_batch_size = 4},
      {.mesh = {1, 1, 1, 2}, .recompute = Recompute::light, .micro_batch_size = 3, .piece_tokens = 8},
      {.mesh = {2}, .micro_batch_size = 2, .fp8_weights = Lifetime::step},
      {.mesh = {2, 1, 2, 2}, .placement = zero3, .recompute = Recompute::full, .piece_tokens = 3},
  };
  for (const Recipe& recipe : fp8_recipes()) {
    Recipe exact = recipe;
    exact.type = DType::fp32;
    exact.fp8 = false;
    const test::Outcome expected = test::world().leads() ? one_step(exact, {}) : test::Outcome{};
    for (const Layout& layout : layouts) {
      const std::optional<Ranks> ranks = test::first_ranks(layout.mesh.ranks());
      if (!ranks) continue;
      const test::Outcome found = one_step(recipe, layout, *ranks, Pacing::hold_compute);
      if (!ranks->leads()) continue;
      const double error = gradient_error(found, expected);
      CAPTURE(&layout - layouts.data(), expected.gradients.begin()->first, error);
      CHECK((error > 0.03 && error < 0.25));
    }
  }
}

TEST_CASE("in fp8, recomputing, offloading and keeping the cast weights change no bit", "[fp8]") {
  if (test::wants_gpu()) return;
  for (const int tensor : {1, 2}) {
    const std::optional<Ranks> ranks = test::first_ranks(tensor);
    for (const Recipe& recipe : ranks ? fp8_recipes() : std::vector<Recipe>{}) {
      const Layout plain{.mesh = {1, 1, 1, tensor}, .micro_batch_size = 4, .piece_tokens = 26};
      std::vector layouts(3, plain);
      layouts[0].recompute = Recompute::light;
      layouts[0].fp8_weights = Lifetime::step;
      layouts[1].recompute = layouts[2].recompute = Recompute::full;
      layouts[2].wave = 2;
      layouts[2].placement = {.offload = Offload::all, .offloaded_units = 99};
      const test::Outcome expected = test::run_trial(recipe, plain, *ranks, Pacing::hold_all);
      for (const Layout& layout : layouts) {
        CAPTURE(tensor, &layout - layouts.data());
        CHECK(
            test::worst_difference(test::run_trial(recipe, layout, *ranks, Pacing::hold_all).weights, expected.weights)
                .first == 0);
      }
    }
  }
}

TEST_CASE("weights are cast once for a wave, or once for a step", "[fp8]") {
  Recipe recipe = fp8_recipe("gptj");
  recipe.batch_size = 4;
  const Speeds a_byte_a_second{.products = INFINITY, .attention = INFINITY, .link = INFINITY};
  const auto bytes = [&](const Layout& layout) {
    return rehearse(Blueprint(recipe, layout, 0), DeviceKind::cpu, open_dry_mesh(0, {}), a_byte_a_second).seconds;
  };
  // A cast reads two bytes, and writes one for each way round.
  constexpr double weights = 3 * 64 * (4 * 128 + 2 * 128);
  CHECK(std::round((bytes({}) - bytes({.wave = 4})) / weights) == (4 - 1) * (3 + 3));
  CHECK(std::round((bytes({}) - bytes({.fp8_weights = Lifetime::step})) / weights) == 4 * (3 + 3) - 4);
}

TEST_CASE("fp8 steps aside on every rank if its trial fails on one", "[fp8]") {
  const auto device = open_cpu(1);
  Recipe recipe = fp8_recipe("gptj");
  Backend backend = backend_of(DeviceKind::cpu);
  settle_fp8(recipe, *device, backend, test::world());
  CHECK(recipe.fp8);
  if (test::world().rank() == test::world().size() - 1) backend.product = [](const Product&) {};
  settle_fp8(recipe, *device, backend, test::world());
  CHECK_FALSE(recipe.fp8);
}

}  // namespace trainer
