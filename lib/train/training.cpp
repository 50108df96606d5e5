#include "train/training.h"

#include "base/log.h"
#include "base/signals.h"
#include "inputs/agreement.h"
#include "output/best.h"
#include "output/budget.h"
#include "output/disk_space.h"
#include "output/reference_file.h"
#include "output/results.h"
#include "train/loop.h"
#include "train/reporter.h"

namespace trainer {

Outcome train(Worker& worker, const RunConfig& config, Rerun rerun, bool profiles) {
  const auto began = std::chrono::steady_clock::now();
  require_shared_output(worker.ranks, config.output);
  RunFolder folder(config, worker.ranks);
  const std::optional<RunRecord> recorded = record_to_resume(folder, config, rerun, worker.ranks);
  const Run run = with_noise(prepare_run(worker, config, recorded ? &*recorded : nullptr, Splits::both));
  const ResumePlan resume_plan = plan_resume(run, config, folder, rerun);
  // Only now is it known whether model.path names an adapter.
  const fs::path result = folder.path() / result_name(run.config);
  if (resume_plan.finished_at) {
    log::info("This run has already finished, at step {}. Its {} is in {}.", *resume_plan.finished_at,
              result_name(run.config), result.string());
    return Outcome::finished;
  }

  folder.on_leader([&] {
    if (!profiles || !has_foreign_profile(folder.path())) return;
    throw SettingError("output",
                       "is {}, which holds {} that the trainer did not write; move it, or leave out --profile",
                       folder.path().string(), profile_name);
  });

  const Range steps{resume_plan.steps_done(), resume_plan.last_step};
  check_disk_space(run, worker, folder, steps);
  ParamSource initial;  // the weights that the run began with, which the frozen ones still are
  run.ranks.together([&] { initial = initial_weights(run.model, run.parameters, run.config.train.seed); });
  const std::optional<Checkpoint>& checkpoint = resume_plan.checkpoint;
  Engine& engine = worker.start(run, checkpoint ? checkpoint->weights(initial) : initial, profiles);
  if (checkpoint) restore_optimizer(run, engine, *checkpoint);
  // Offloading has now claimed its space, perhaps on the same disk.
  if (run.config.memory.offload_path) check_disk_space(run, worker, folder, steps);
  announce_start(run, engine, resume_plan.last_step);
  stop_signals::defer();
  folder.begin(resume_plan.record);
  if (!prepare_reference(run, engine, folder, resume_plan, initial, began)) {
    log::info("Stopped while the pairs were being scored. Run the same command again to go on.");
    return Outcome::stopped_early;
  }

  const CheckpointInfo reached = run_steps(run, worker, folder, resume_plan, began);
  if (reached.step < resume_plan.last_step && !is_out_of_patience(run.config.train, reached.notes)) {
    log::info("Stopped at step {} of {}, with a checkpoint in {}. Run the same command again to go on.", reached.step,
              resume_plan.last_step, folder.checkpoints().string());
    return Outcome::stopped_early;
  }
  folder.keep_checkpoints(run.config.checkpoint.keep.value_or(1));
  const ChosenWeights chosen = choose_weights(run, folder, reached);
  announce_ending(run, resume_plan.last_step, reached, chosen.info);
  folder.expect_result(with_ending(resume_plan.record, chosen), reached.step);
  export_result(run, engine, result, initial, resume_plan.identity, chosen);
  announce_result(run, engine, result);
  announce_best(run, folder, chosen.info);
  return Outcome::finished;
}

}  // namespace trainer
