#include "engine/dry_run.h"

namespace trainer {
namespace {

/// Every buffer grows with the tokens, the targets and the records, so this batch needs the most of each.
class LargestBatch {
 public:
  explicit LargestBatch(const RankPlan& rank_plan) {
    const auto words = [](int64_t count) { return Tensor::dense(dry_address(0), DType::int32, 1, count); };
    const int64_t length = rank_plan.recipe.sequence_tokens();
    const int64_t records = rank_plan.layout.micro_batch_size;
    const int ranks = rank_plan.token_share.ranks;
    const int context = rank_plan.layout.mesh.context;
    for (int64_t i = 0; i <= records; ++i) {
      starts_.push_back(static_cast<int32_t>(i * length));
      run_starts_.push_back(static_cast<int32_t>(std::min(i * length, rank_plan.micro_batch_tokens)));
      own_starts_.push_back(run_starts_.back() / ranks);
    }
    const Tensor all = words(rank_plan.micro_batch_tokens);
    const Boundaries sequences{words(records + 1), starts_.data(), length};
    const op::Grouping groups{all, all, all};
    batch = {all.cols, all, all, all, sequences, sequences, groups, groups, all, all, all, all, rank_plan.token_share};
    batch.own_serials = words(all.cols / ranks);
    batch.whole_records = batch.whole_scored_records = sequences;
    batch.records = batch.scored_records = {sequences.on_device, run_starts_.data(), std::min(length, all.cols)};
    batch.own_records = {sequences.on_device, own_starts_.data(), length};
    if (!rank_plan.recipe.tuning.preference) return;

    const int64_t side = rank_plan.recipe.sequence_length;
    for (int64_t i = 0; i <= 2 * records; ++i) sides_.push_back(static_cast<int32_t>(i * side));
    batch.sequences = batch.keys = {words(2 * records + 1), sides_.data(), side};
    // A pair has four rows or more, and fewer than twice as many keys.
    const Tensor whole = words(all.cols * context);
    const Tensor scores = Tensor::dense(dry_address(0), DType::fp32, whole.cols / 4, 2);
    batch.pairs = {words(op::spans_of_a_pair * scores.rows + 1), scores, scores, words(2 * whole.cols), whole, whole};
  }

  Batch batch;

 private:
  std::vector<int32_t> starts_, run_starts_, own_starts_, sides_;
};

}  // namespace

int64_t batch_bytes(const RankPlan& rank_plan) {
  return rank_plan.micro_batches * rank_plan.micro_batch_words() * size_of(DType::int32);
}

Footprint dry_run(const RankPlan& rank_plan, DeviceKind kind, const Mesh& dry_mesh, const Speeds& speeds) {
  DryDevice device(kind, speeds);
  Executor executor(rank_plan, device, dry_mesh, Kernels(device));
  const LargestBatch largest(rank_plan);
  const std::vector<Batch> batches(rank_plan.micro_batches, largest.batch);
  Footprint footprint{.store = executor.store().sizes(), .offloaded = executor.offloaded_bytes()};
  const auto run = [&](ScheduleOptions::Goal goal, std::optional<Work::Late> late, int64_t times_a_step,
                       bool only_counts = false) {
    const Effort before = device.effort();
    const double start = device.seconds();
    executor.arena().begin_dry_run();
    executor.run({.goal = goal,
                  .batches = std::span(batches).first(rank_plan.schedule_options(goal).micro_batches),
                  .late = late,
                  .only_counts = only_counts});
    ArenaPlan plan = executor.arena().end_dry_run();
    if (late || goal != ScheduleOptions::Goal::accumulate)
      footprint.plans.at(static_cast<size_t>(goal)) = std::move(plan);
    footprint.seconds += static_cast<double>(times_a_step) * (device.seconds() - start);
    for (const auto bytes : {&Effort::link_bytes, &Effort::network_bytes, &Effort::offload_bytes})
      footprint.effort.*bytes += times_a_step * (device.effort().*bytes - before.*bytes);
  };
  const bool trains = rank_plan.recipe.tuning.trains;
  if (ExpertLoad::needs_counting_pass(rank_plan)) run(ScheduleOptions::Goal::evaluate, {}, 1, true);
  run(ScheduleOptions::Goal::train, Work::Late{}, trains ? 1 : 0);
  if (rank_plan.recipe.privacy) {
    // Only a step's first round makes the late updates, and finds the host far ahead.
    run(ScheduleOptions::Goal::accumulate, Work::Late{}, 0);
    run(ScheduleOptions::Goal::accumulate, {}, rank_plan.rounds(rank_plan.recipe.batch_size) - 1);
  }
  run(ScheduleOptions::Goal::evaluate, {}, trains ? 0 : 1);
  run(ScheduleOptions::Goal::drain, Work::Late{}, 0);
  footprint.effort.temporary_bytes = device.effort().temporary_bytes;
  const StoreSizes& store = footprint.store;
  const int64_t copies_of_batches = kind == DeviceKind::cpu ? 3 : 1;
  footprint.other = device.peak_memory() - store.weights - store.gradients - store.optimizer +
                    copies_of_batches * batch_bytes(rank_plan);
  return footprint;
}

}  // namespace trainer
