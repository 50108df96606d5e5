#include "train/training.h"

#include "base/log.h"
#include "base/signals.h"
#include "inputs/agreement.h"
#include "output/disk_space.h"
#include "output/results.h"
#include "train/loop.h"
#include "train/reporter.h"

namespace trainer {
namespace {

/// From the resume plan's checkpoint if it has one. Returns the weights that the run began with, which the frozen ones
/// still are.
ParamSource start_engine(Session& session, const ResumePlan& resume_plan) {
  ParamSource initial;
  session.ranks.together(
      [&] { initial = initial_weights(session.model, session.parameters(), session.config.train.seed); });
  if (resume_plan.checkpoint) {
    restore(session, *resume_plan.checkpoint, initial);
  } else {
    session.start(initial);
  }
  return initial;
}

}  // namespace

Outcome train(Session& session, Rerun rerun) {
  const auto began = std::chrono::steady_clock::now();
  require_shared_output(session.ranks, session.config.output);
  RunFolder folder(session.config, session.ranks);
  const ResumePlan resume_plan = plan_resume(session, folder, rerun);
  // Only now is it known whether model.path names an adapter.
  const fs::path result = folder.path() / result_name(session.config);
  if (resume_plan.finished_at) {
    log::info("This run has already finished, at step {}. Its {} is in {}.", *resume_plan.finished_at,
              result_name(session.config), result.string());
    return Outcome::finished;
  }

  folder.on_leader([&] {
    if (!session.profiles || !has_foreign_profile(folder.path())) return;
    throw SettingError("output",
                       "is {}, which holds {} that the trainer did not write; move it, or leave out --profile",
                       folder.path().string(), profile_name);
  });

  const Range steps{resume_plan.steps_done(), resume_plan.last_step};
  check_disk_space(session, folder, steps);
  const ParamSource initial = start_engine(session, resume_plan);
  // Offloading has now claimed its space, perhaps on the same disk.
  if (session.config.memory.offload_path) check_disk_space(session, folder, steps);
  announce_start(session, resume_plan.last_step);
  stop_signals::defer();
  folder.begin(resume_plan.record);

  const CheckpointInfo reached = run_steps(session, folder, resume_plan, began);
  if (reached.step < resume_plan.last_step) {
    log::info("Stopped at step {} of {}, with a checkpoint in {}. Run the same command again to go on.", reached.step,
              resume_plan.last_step, folder.checkpoints().string());
    return Outcome::stopped_early;
  }
  folder.keep_checkpoints(session.config.checkpoint.keep.value_or(1));
  folder.expect_result(resume_plan.record, resume_plan.last_step);
  export_result(session, result, initial, resume_plan.identity, reached);
  announce_result(session, result);
  announce_best(session, folder, reached);
  return Outcome::finished;
}

}  // namespace trainer
