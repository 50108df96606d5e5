// Counts the steps of random meshes, and replays their communication as if every call blocked until all its partners
// had made it too. That is stricter than any real transport, in which streams also run side by side.

#include <catch2/catch_test_macros.hpp>
#include <numeric>
#include <set>

#include "train/trial.h"

namespace trainer {
namespace {

/// A call, with the ranks that must make it together.
struct Meeting {
  Call::Kind kind;
  int64_t bytes;
  int axis;
  std::vector<int> ranks;
};

struct Dice {
  Random random;
  uint64_t thrown = 0;

  int below(int bound) { return static_cast<int>(random.bits(thrown++) % bound); }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(static_cast<int>(choices.size()))];
  }
};

std::vector<Meeting> meetings_of(const Recipe& recipe, const Layout& layout, int rank) {
  std::vector<Call> calls;
  const Mesh mesh = open_dry_mesh(rank, layout.mesh, 8, &calls);
  dry_run(RankPlan(recipe, layout, rank), DeviceKind::cpu, mesh);
  const std::span<const MeshAxis> axes = mesh_axes();
  std::vector<Meeting> meetings;
  for (const Call& call : calls) {
    const auto axis = std::ranges::find(axes, call.group, [&](const MeshAxis& row) { return (mesh.*row.group).get(); });
    const Members members = axis->members(layout.mesh, rank);
    Meeting& meeting = meetings.emplace_back(call.kind, call.bytes, static_cast<int>(axis - axes.begin()));
    const auto member = [&](int index) { return rank + (index - members.index) * members.stride; };
    if (call.peer < 0) {
      for (int index = 0; index < call.group->size(); ++index) meeting.ranks.push_back(member(index));
    } else {
      meeting.ranks =
          call.kind == Call::Kind::send ? std::vector{rank, member(call.peer)} : std::vector{member(call.peer), rank};
      meeting.kind = Call::Kind::send;
    }
  }
  return meetings;
}

/// Whether every rank gets to its end.
bool completes(const std::vector<std::vector<Meeting>>& meetings) {
  std::vector<size_t> next(meetings.size());
  std::vector<int> arrived(meetings.size());
  for (size_t rank = 0; rank < meetings.size(); ++rank) arrived[rank] = static_cast<int>(rank);
  while (!arrived.empty()) {
    const int rank = arrived.back();
    arrived.pop_back();
    if (next[rank] == meetings[rank].size()) continue;
    const Meeting& mine = meetings[rank][next[rank]];
    const auto is_there = [&](int other) {
      if (next[other] == meetings[other].size()) return false;
      const Meeting& theirs = meetings[other][next[other]];
      return theirs.kind == mine.kind && theirs.bytes == mine.bytes && theirs.axis == mine.axis &&
             theirs.ranks.front() == mine.ranks.front() && theirs.ranks.back() == mine.ranks.back();
    };
    if (!std::ranges::all_of(mine.ranks, is_there)) continue;
    for (const int other : mine.ranks) {
      ++next[other];
      arrived.push_back(other);
    }
  }
  for (size_t rank = 0; rank < meetings.size(); ++rank) {
    if (next[rank] < meetings[rank].size()) return false;
  }
  return true;
}

}  // namespace

TEST_CASE("every collective and send has its partners, and nothing deadlocks") {
  const Ranks& world = test::world();
  for (int seed = world.rank(); seed < 200; seed += world.size()) {
    Dice dice{Random(seed, Purpose::shuffle)};
    const bool has_experts = seed >= 160;
    Recipe recipe = test::small_recipe(has_experts ? dice.pick({"mixtral", "qwen2_moe"})
                                                   : dice.pick({"gptj", "neox-serial", "gpt2"}));
    Axes mesh{1 + dice.below(6), 1 + dice.below(2), 1 + dice.below(4), dice.pick({1, 1, 2, 4})};
    if (seed < 2) mesh = seed == 0 ? Axes{8, 4, 8, 4} : Axes{4, 2, 64, 2};
    // Every other seed splits sequences, as far as the heads and the ranks allow.
    if (seed % 2 == 1) mesh.context = std::gcd(mesh.replica * mesh.shard, 4 / mesh.tensor);
    recipe.architecture.layers = mesh.pipeline + dice.below(3);
    recipe.architecture.blocks.resize(recipe.architecture.layers, recipe.architecture.blocks.back());
    recipe.architecture.tied = dice.below(2) == 0 && !recipe.architecture.head_bias;
    recipe.batch_size = 1 + dice.below((seed < 2 ? 3 : 9) * mesh.data());
    if (dice.below(3) == 0)
      recipe.tuning.freeze = {dice.pick({"*.[01].*", has_experts ? "*.experts.*" : "*.bias", "*[.]0[.]*"})};
    if (dice.below(4) == 0) recipe.tuning = {.lora = LoraConfig{}};
    if (dice.below(5) == 0)
      recipe.tuning = {.freeze = {"*"},
                       .unfreeze = {std::format("*.{}.*", dice.below(static_cast<int>(recipe.architecture.layers)))}};
    if (seed % 3 == 1 && !has_experts) recipe.privacy.emplace();
    if (has_experts) {
      // No message's size depends on the routers, so this holds for any routing.
      recipe.architecture.mixture.router_loss = dice.pick({0.0, 0.1});
      mesh.expert = std::min(mesh.replica * mesh.shard, 8 / mesh.tensor) - dice.below(2);
      while (mesh.expert == 0 || mesh.replica * mesh.shard % mesh.expert != 0)
        mesh.expert = std::max(mesh.expert - 1, 1);
    }
    const int sharding = dice.below(3);
    const Layout layout{
        .mesh = mesh,
        .placement = {sharding > 0, sharding > 1, DType::fp32,
                      dice.pick({Offload::none, Offload::optimizer, Offload::all}), dice.below(4)},
        .unit = {dice.pick({UnitSize::Kind::sublayer, UnitSize::Kind::block})},
        .recompute = dice.pick({Recompute::none, Recompute::full}),
        .wave = 1 + dice.below(2),
        .schedule = dice.pick({PipelineSchedule::zero_bubble, PipelineSchedule::one_forward_one_backward}),
        .piece_tokens = dice.pick({4, 512}),
        .clipping = dice.pick({Clipping::defer, Clipping::keep}),
        .mlp_chunk = dice.pick({0, 3}),
        .head_group_rows = dice.pick({1, 512})};
    std::vector<std::vector<Meeting>> meetings(mesh.ranks());
    for (int rank = 0; rank < mesh.ranks(); ++rank) meetings[rank] = meetings_of(recipe, layout, rank);
    CAPTURE(seed);
    CHECK(completes(meetings));
    if (mesh.ranks() == 1) continue;
    meetings.back().erase(meetings.back().begin());
    CHECK_FALSE(completes(meetings));
  }
}

}  // namespace trainer
