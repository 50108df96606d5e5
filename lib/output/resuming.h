#pragma once

#include "output/run_folder.h"
#include "privacy/ledger.h"

/// Decides what a run does about what its output folder holds. Every function is collective.
namespace trainer {

/// What becomes of an earlier run in the output folder.
enum class Rerun { resume, restart };

struct ResumePlan {
  RunRecord record;
  ModelIdentity identity;                ///< of the model that the run starts from
  int64_t steps = 0;                     ///< of the whole run, as configured; the learning rate follows them
  int64_t last_step = 0;                 ///< `steps`, unless the privacy budget runs out before
  std::optional<int64_t> finished_at;    ///< if the folder holds the result of that many steps already, or more
  std::optional<Checkpoint> checkpoint;  ///< to go on from
  std::optional<Ledger> ledger;          ///< of a private run, before the steps that remain

  int64_t steps_done() const { return checkpoint ? checkpoint->info().step : 0; }
};

/// The record of the run to resume, if the folder exists and holds one. An evidently other experiment is a
/// SettingError.
std::optional<RunRecord> record_to_resume(RunFolder& folder, const RunConfig& requested, Rerun rerun,
                                          const Ranks& ranks);

/// Claims the folder for a run whose config was `requested`. Another experiment there is a SettingError.
ResumePlan plan_resume(const Run& run, const RunConfig& requested, RunFolder& folder, Rerun rerun);

/// Gives the engine the optimizer's state of the checkpoint.
void restore_optimizer(const Run& run, Engine& engine, const Checkpoint& checkpoint);

}  // namespace trainer
