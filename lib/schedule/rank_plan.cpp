#include "schedule/rank_plan.h"

#include <algorithm>

namespace trainer {

RankPlan::RankPlan(Recipe given_recipe, const Layout& given_layout, int given_rank)
    : recipe(std::move(given_recipe)),
      layout(given_layout),
      rank(given_rank),
      micro_batches(
          static_cast<int>(ceil_div(ceil_div(recipe.batch_size, layout.mesh.data()), layout.micro_batch_size))),
      micro_batch_tokens(round_up(layout.micro_batch_size * recipe.sequence_tokens(), layout.mesh.tensor)) {
  const Axes place = layout.mesh.place_of(rank);
  const int64_t most_pieces = layout.mesh.tensor > 1 ? 4 : 1;
  token_share = {place.tensor, layout.mesh.tensor,
                 static_cast<int>(std::clamp<int64_t>(micro_batch_tokens / layout.piece_tokens, 1, most_pieces))};
  const Architecture& model = recipe.architecture;
  decoder = build_decoder(model, recipe.tuning,
                          {place.tensor, layout.mesh.tensor, layout.unit.kind == UnitSize::Kind::sublayer});
  if (recipe.fp8) check_fp8_widths(model, layout.mesh.tensor);
  const auto attention_flops = static_cast<double>(2 * recipe.sequence_length * model.heads * model.head_size);
  const std::vector<Range> stages = balance_stages(decoder, layout.mesh.pipeline, attention_flops);
  units = form_units(decoder, layout.unit, stages);
  layout.placement.has_rounds = recipe.privacy.has_value();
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
