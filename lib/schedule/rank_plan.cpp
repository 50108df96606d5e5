#include "schedule/rank_plan.h"

#include <algorithm>

namespace trainer {
namespace {

/// Work that overlaps its own communication is cut into so many parts at most.
constexpr int64_t most_overlapped = 4;

}  // namespace

int64_t context_tokens(const Recipe& recipe, const Layout& layout) {
  return round_up(ceil_div(layout.micro_batch_size * recipe.sequence_tokens(), layout.mesh.context),
                  layout.mesh.tensor);
}

ContextShare context_share(const Recipe& recipe, const Layout& layout, int rank) {
  const Axes& mesh = layout.mesh;
  if (mesh.context == 1) return {};
  const int64_t rows = context_tokens(recipe, layout) * (recipe.architecture.heads / mesh.tensor);
  return {mesh.place_of(rank).context, mesh.context,
          static_cast<int>(std::clamp<int64_t>(rows / layout.head_group_rows, 1, most_overlapped))};
}

int mlp_chunks(const Recipe& recipe, const Layout& layout) {
  const Tuning& tuning = recipe.tuning;
  const bool recomputes = layout.recompute == Recompute::full && layout.recomputed_blocks > 0;
  const bool holds_operands =
      recipe.privacy && layout.clipping == Clipping::defer && (!tuning.lora || !tuning.unfreeze.empty());
  if (layout.mlp_chunk == 0 || (tuning.trains && !recomputes) || holds_operands) return 1;
  return static_cast<int>(ceil_div(context_tokens(recipe, layout), layout.mlp_chunk));
}

RankPlan::RankPlan(Recipe given_recipe, const Layout& given_layout, int given_rank)
    : recipe(std::move(given_recipe)),
      layout(given_layout),
      rank(given_rank),
      micro_batches(
          static_cast<int>(ceil_div(ceil_div(recipe.batch_size, layout.mesh.data()), layout.micro_batch_size))),
      micro_batch_tokens(context_tokens(recipe, layout)) {
  const Axes place = layout.mesh.place_of(rank);
  const int chunks = mlp_chunks(recipe, layout);
  const int64_t pieces =
      chunks * std::clamp<int64_t>(micro_batch_tokens / chunks / layout.piece_tokens, 1, most_overlapped);
  token_share = {place.tensor, layout.mesh.tensor, layout.mesh.tensor > 1 ? static_cast<int>(pieces) : 1,
                 context_share(recipe, layout, rank)};
  const Architecture& model = recipe.architecture;
  const int64_t saving_nothing = recipe.tuning.trains ? layout.recomputed_blocks : model.layers;
  decoder = build_decoder(model, recipe.tuning,
                          {.tensor_rank = place.tensor,
                           .tensor_degree = layout.mesh.tensor,
                           .halve_parallel_blocks = layout.unit.kind == UnitSize::Kind::sublayer,
                           .chunked_blocks = chunks > 1 ? saving_nothing : 0,
                           .mlp_chunks = chunks,
                           .expert_rank = place.expert,
                           .expert_degree = layout.mesh.expert});
  if (recipe.fp8) check_fp8_widths(model, layout.mesh.tensor);
  const auto attention_flops = static_cast<double>(2 * recipe.sequence_length * model.heads * model.head_size);
  const std::vector<Range> stages = balance_stages(decoder, layout.mesh.pipeline, attention_flops);
  units = form_units(decoder, layout.unit, stages);
  layout.placement.has_rounds = recipe.privacy.has_value();
  layout.placement.shards_experts = layout.mesh.expert_shard() > 1;
  place_units(units, layout.placement, stages);
  stage_map = stage_map_of(decoder, units, stages);
  for (int layer = 0; layer < stage_map.head(); ++layer) {
    stage_map.offloads_input[layer] = layout.placement.offload == Offload::all && recompute(layer) == Recompute::full;
  }
  layers = stages[place.pipeline];
  if (recipe.tuning.trains)
    training = make_program(stage_map, schedule_options(ScheduleOptions::Goal::train), place.pipeline);
  if (recipe.privacy)
    accumulating = make_program(stage_map, schedule_options(ScheduleOptions::Goal::accumulate), place.pipeline);
  evaluation = make_program(stage_map, schedule_options(ScheduleOptions::Goal::evaluate), place.pipeline);
  draining = make_program(stage_map, schedule_options(ScheduleOptions::Goal::drain), place.pipeline);
}

const Program& RankPlan::program(ScheduleOptions::Goal goal) const {
  return *std::array{&training, &evaluation, &draining, &accumulating}.at(static_cast<size_t>(goal));
}

ScheduleOptions RankPlan::schedule_options(ScheduleOptions::Goal goal) const {
  if (recipe.privacy && ScheduleOptions::trains(goal)) {
    const int round = std::min(layout.wave, micro_batches);
    return {goal, round, layout.mesh.pipeline > 1 ? 1 : round, layout.schedule, true};
  }
  // Evaluation keeps next to nothing of a micro-batch, so sharded weights can serve several at a time.
  constexpr int evaluation_wave = 4;
  const bool widens =
      goal == ScheduleOptions::Goal::evaluate && units.front().gathers_weights && layout.mesh.pipeline == 1;
  const int wave = recipe.privacy && layout.mesh.pipeline > 1 ? 1 : layout.wave;
  return {goal, micro_batches, widens ? std::max(wave, evaluation_wave) : wave, layout.schedule};
}

int64_t RankPlan::rounds(int64_t sequences) const {
  const int64_t each =
      layout.mesh.data() * layout.micro_batch_size * schedule_options(ScheduleOptions::Goal::train).micro_batches;
  return std::max<int64_t>(1, ceil_div(sequences, each));
}

Recompute RankPlan::recompute(int layer) const {
  const int64_t block = decoder.layers[layer]->block;
  const bool chosen = block >= 0 && block < std::min(layout.recomputed_blocks, recipe.architecture.layers);
  return chosen ? layout.recompute : Recompute::none;
}

}  // namespace trainer
