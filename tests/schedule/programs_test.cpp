#include <catch2/catch_test_macros.hpp>

#include "families/description.h"
#include "schedule/rank_plan.h"
#include "schedule/schedule.h"

namespace trainer {
namespace {

Recipe recipe_of(const std::string& family, int64_t layers, int64_t batch_size, int64_t vocabulary = 64) {
  const NewModelConfig shape{.family = family, .layers = layers, .hidden = 32, .heads = 2, .vocabulary = vocabulary};
  return {
      .architecture = describe_new_model(shape, 0, {}).architecture, .sequence_length = 8, .batch_size = batch_size};
}

auto count(const Program& program, Action action) { return std::ranges::count(program, action, &Instruction::action); }

auto place(const Program& program, const Instruction& instruction) {
  return std::ranges::find(program, instruction) - program.begin();
}

}  // namespace

TEST_CASE("gathers are prefetched, and reductions overlap the backward pass") {
  const Program program = RankPlan(recipe_of("gptj", 4, 2), {.mesh = {1, 1, 2}, .placement = {true, true}}, 0).training;
  CHECK(place(program, {Action::fetch, 3}) < place(program, {Action::forward, 2}));
  CHECK(place(program, {Action::fetch, 3}) > place(program, {Action::release, 1}));
  CHECK(place(program, {Action::reduce_last, 3}) < place(program, {Action::backward, 2}));
  CHECK(place(program, {Action::retire, 3}) > place(program, {Action::weight_gradient, 2}));
}

TEST_CASE("every round of a private step makes the passes of a plain one, and only the last updates") {
  Recipe recipe = recipe_of("gptj", 4, 8);
  const Program plain = RankPlan(recipe, {.micro_batch_size = 8}, 0).training;
  recipe.privacy.emplace();
  const RankPlan rounds(recipe, {.micro_batch_size = 3}, 0);
  for (const Action action : {Action::forward, Action::backward, Action::weight_gradient}) {
    CHECK(count(rounds.training, action) == count(plain, action));
    CHECK(count(rounds.accumulating, action) == count(plain, action));
  }
  CHECK(count(rounds.training, Action::update) == count(plain, Action::update));
  CHECK(count(rounds.accumulating, Action::update) == 0);
  CHECK(rounds.rounds(0) == 1);
  CHECK(rounds.rounds(10) == 4);
}

TEST_CASE("a sharded unit moves once a wave, and a resident gradient is reduced once a step") {
  const auto program = [](const Placement& placement, int wave) {
    return RankPlan(recipe_of("neox", 4, 8), {.mesh = {1, 1, 2}, .placement = placement, .wave = wave}, 0).training;
  };
  CHECK(count(program({true, true}, 4), Action::reduce) == 0);
  CHECK(count(program({true, true}, 1), Action::reduce) == 3 * 6);
  CHECK(count(program({}, 1), Action::reduce) == 0);
  CHECK(count(program({true, true}, 4), Action::fetch) == 6 + 3);
}

TEST_CASE("the backward pass stops at the first trained layer, and frozen units are never reduced") {
  Recipe recipe = recipe_of("gptj", 4, 1);
  recipe.tuning.freeze = {"*wte*", "*.h.[01].*", "*ln_f*", "lm_head*"};
  const Program program = RankPlan(recipe, {}, 0).training;
  CHECK(count(program, Action::backward) == 3);
  CHECK(count(program, Action::reduce_last) == 2);
  CHECK(count(program, Action::update) == 2);
}

TEST_CASE("units are sublayers, blocks or several blocks") {
  const auto units = [](UnitSize size) { return RankPlan(recipe_of("neox", 4, 1), {.unit = size}, 0).units.size(); };
  CHECK(units({UnitSize::Kind::sublayer}) == 10);
  CHECK(units({}) == 6);
  CHECK(units({UnitSize::Kind::parameters, 20'000}) == 4);
}

TEST_CASE("stages are balanced by cost, the head's included") {
  // This head costs about as much as four blocks.
  const RankPlan rank_plan(recipe_of("gptj", 8, 1, 1570), {.mesh = {3}}, 0);
  CHECK(rank_plan.stage_map.stages == std::vector<Range>{{0, 5}, {5, 9}, {9, 10}});
}

TEST_CASE("the schedules idle as their papers say") {
  for (const int stages : {2, 4}) {
    const RankPlan rank_plan(recipe_of("gptj", 8, 8), {.mesh = {stages}}, 0);
    const auto idle = [&](PipelineSchedule schedule) {
      return idle_share(rank_plan.stage_map, {.micro_batches = 8, .schedule = schedule});
    };
    CHECK(std::abs(idle(PipelineSchedule::one_forward_one_backward) - (stages - 1.0) / (8 + stages - 1)) < 1e-9);
    CHECK(std::abs(idle(PipelineSchedule::zero_bubble) - (stages - 1.0) / (3 * 8 + stages - 1)) < 1e-9);
  }
}

TEST_CASE("an offloaded unit is updated beside the next forward pass") {
  const Program program = RankPlan(recipe_of("gptj", 4, 1), {.placement = {.offload = Offload::optimizer}}, 0).training;
  CHECK(program.back().action == Action::clip);
  CHECK(place(program, {Action::update, 4}) > place(program, {Action::forward, 2}));
  CHECK(place(program, {Action::load, 4}) < place(program, {Action::forward, 2}));
  CHECK(place(program, {Action::update, 4}) < place(program, {Action::forward, 4}));
}

}  // namespace trainer
