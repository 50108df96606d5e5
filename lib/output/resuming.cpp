#include "output/resuming.h"

#include "base/log.h"
#include "inputs/identifying.h"
#include "output/best.h"
#include "output/budget.h"
#include "run/batches.h"
#include "token_cache/token_cache.h"

namespace trainer {
namespace {

void refuse_if_any(const std::vector<std::string>& differences, const RunFolder& folder) {
  if (differences.empty()) return;
  std::string lines;
  for (const std::string& line : differences) lines += format_text("  {}\n", line);
  throw SettingError("output",
                     "is {}, which holds another experiment:\n{}Choose another output, or add --restart, which moves "
                     "the old run to {}.old-N",
                     folder.path().string(), lines, fs::canonical(folder.path()).filename().string());
}

void refuse_to_move_inputs(const Run& run, const RunFolder& folder) {
  const RunConfig& config = run.config;
  std::vector<std::string> needed{fs::current_path(), config.model.path, config.model.tokenizer.value_or("")};
  if (run.model.repository) needed.push_back(run.model.repository->folder());
  for (const auto& paths : {config.data.train, config.data.validation}) {
    needed.insert(needed.end(), paths.begin(), paths.end());
  }
  for (const fs::path& moved : own_files(folder.path())) {
    for (const std::string& path : needed) {
      if (path.empty() || !lies_in(expand_home(path), moved)) continue;
      throw SettingError("output", "is {}, whose {} --restart would move, but the run needs {}; choose another output",
                         folder.path().string(), moved.filename().string(), path);
    }
  }
}

/// The weights are read unless the hub's commit vouches for them and nothing will need them again.
ModelIdentity identity_of(const Run& run) {
  const bool has_frozen = !std::ranges::all_of(run.parameters, &ParamSpec::trained);
  ModelIdentity identity = identify(run.model, run.ranks, has_frozen ? Reading::always : Reading::unless_pinned);
  if (run.config.lora) identity.storage = run.config.lora->base;
  return identity;
}

void remark_on_earlier_stage(const Run& run, const RunFolder& folder) {
  folder.on_leader([&] {
    const std::string& path = run.config.model.path;
    const std::optional<RunRecord> stage = path.empty() ? std::nullopt : record_of_result(expand_home(path));
    if (!stage || !validates_on_trained_data(run, *stage)) return;
    log::warning(
        "{} may have been trained on the part of data.train that this run holds out, which would flatter the "
        "validation loss. Give both runs the same data settings and seed, or name files in data.validation.",
        path);
  });
}

void announce_resume(const ResumePlan& resume_plan, const OptimizerConfig& optimizer) {
  const CheckpointInfo& info = resume_plan.checkpoint->info();
  log::info("Resuming from {}.", resume_plan.checkpoint->folder().string());
  const int64_t planned = std::stoll(info.notes.at("steps"));
  if (planned == resume_plan.steps || info.step == resume_plan.steps) return;
  const double before = learning_rate(optimizer, std::min(info.step, planned - 1), planned);
  const double now = learning_rate(optimizer, info.step, resume_plan.steps);
  log::info(
      "The run now has {} steps instead of {}, so the learning rate {}.", resume_plan.steps, planned,
      before == now ? format_text("stays at {:.3g}", now) : format_text("changes from {:.3g} to {:.3g}", before, now));
}

void find_checkpoint(ResumePlan& resume_plan, const Run& run, const RunFolder& folder, const EarlierRun& earlier) {
  resume_plan.checkpoint = folder.resume_point();
  if (!resume_plan.checkpoint && earlier.result_step) {
    throw SettingError("output",
                       "is {}, which finished at step {} and has no whole checkpoint to go on from; train {} into "
                       "another output, or add --restart",
                       folder.path().string(), *earlier.result_step,
                       (folder.path() / result_name(run.config)).string());
  }
  if (!resume_plan.checkpoint) return log::warning("No checkpoint is whole, so the run starts over.");
  const CheckpointInfo& info = resume_plan.checkpoint->info();
  refuse_if_any(record_differences({info.config, info.notes}, resume_plan.record, run), folder);
  if (info.step > resume_plan.steps) {
    throw SettingError(run.config.train.steps ? "train.steps" : "train.epochs",
                       "ends the run at step {}, but {} has reached step {}; raise it, or add --restart",
                       resume_plan.steps, folder.path().string(), info.step);
  }
  announce_resume(resume_plan, run.config.optimizer);
}

/// A private run's record has only their number, so the token cache remembers the rest.
void refuse_other_records(const Run& run, const RunFolder& folder) {
  folder.on_leader([&] {
    const fs::path file = fingerprint_file(run.config.data, folder.path());
    if (!fs::exists(file)) {
      return log::warning("The token cache does not know this run, so a change in its records would go unnoticed.");
    }
    if (read_text(file) == run.data.train->fingerprint()) return;
    refuse_if_any({format_text("the tokens of data.train have changed, according to {}", file.string())}, folder);
  });
}

[[noreturn]] void refuse_to_overspend(const Run& run, const Ledger& ledger, std::string_view consequence) {
  throw SettingError("privacy.epsilon",
                     "is {}, which this run's {} steps have spent, so {}. A new run, with another output or "
                     "--restart, adds its own epsilon to that",
                     *run.config.privacy->epsilon, ledger.steps, consequence);
}

/// Whether the earlier run has a result, and no budget is left to go on from it.
bool has_spent_all(const ResumePlan& resume_plan, const Run& run, const EarlierRun& earlier) {
  if (!resume_plan.ledger || !earlier.result_step || affordable_steps(run, *resume_plan.ledger, 1) > 0) return false;
  if (resume_plan.steps <= std::stoll(earlier.record.note("steps"))) return true;
  refuse_to_overspend(run, *resume_plan.ledger, "it cannot take more");
}

void take_up(ResumePlan& resume_plan, const Run& run, const RunFolder& folder, const EarlierRun& earlier) {
  const TrainConfig& train = run.config.train;
  const bool has_ended = earlier.result_step >= resume_plan.steps ||
                         (earlier.result_step && is_out_of_patience(train, earlier.record.notes)) ||
                         has_spent_all(resume_plan, run, earlier);
  // Another choice of weights is exported from the checkpoints.
  if (has_ended && earlier.record.parsed_config().train.result == train.result) {
    resume_plan.finished_at = earlier.result_step;
    return;
  }
  if (resume_plan.ledger && folder.lacks_ledger()) {
    throw InputError("{} is missing, so what the run has spent is unknown; put it back, or add --restart",
                     folder.ledger().string());
  }
  find_checkpoint(resume_plan, run, folder, earlier);
}

/// Ends the run where the budget does, and makes durable what a resume will need to know.
void keep_to_budget(ResumePlan& resume_plan, const Run& run, const RunFolder& folder) {
  const Ledger& ledger = *resume_plan.ledger;
  const int64_t done = resume_plan.steps_done();
  resume_plan.last_step = done + affordable_steps(run, ledger, resume_plan.steps - done);
  if (resume_plan.last_step == 0)
    refuse_to_overspend(run, ledger, "it cannot start over now that no checkpoint is left");
  if (ledger.steps > done) {
    log::warning("{} steps that were released before are lost, and still count against the budget.",
                 ledger.steps - done);
  }
  if (resume_plan.last_step < resume_plan.steps) {
    log::warning("privacy.epsilon ends the run at step {} of {}.", resume_plan.last_step, resume_plan.steps);
  }
  folder.on_leader([&] {
    announce_privacy(ledger, resume_plan.last_step - done);
    write_atomically(fingerprint_file(run.config.data, folder.path()), run.data.train->fingerprint());
    folder.write_ledger(ledger.to_json());
  });
}

}  // namespace

std::optional<RunRecord> record_to_resume(RunFolder& folder, const RunConfig& requested, Rerun rerun,
                                          const Ranks& ranks) {
  // A new folder is made only once the config has proved sound.
  const std::optional<EarlierRun> earlier = folder.exists() ? folder.claim() : std::nullopt;
  if (!earlier || rerun == Rerun::restart) return {};
  const RunConfig config = with_recorded_experiment(requested, earlier->record);
  ranks.together([&] { refuse_if_any(evident_differences(earlier->record, config), folder); });
  return earlier->record;
}

ResumePlan plan_resume(const Run& run, const RunConfig& requested, RunFolder& folder, Rerun rerun) {
  const int64_t steps = count_steps(run);
  const ModelIdentity identity = identity_of(run);
  ResumePlan resume_plan{record_of(run, requested, identity, steps), identity, steps, steps};
  remark_on_earlier_stage(run, folder);

  std::optional<EarlierRun> earlier = folder.claim();
  std::optional<Ledger> found = find_ledger(run, folder);
  if (rerun == Rerun::restart && (earlier || (found && found->steps > 0))) {
    folder.on_leader([&] { refuse_to_move_inputs(run, folder); });
    folder.move_aside();
    earlier.reset();
    if (found) found = carried_over(*found);
  }
  if (earlier) refuse_if_any(record_differences(earlier->record, resume_plan.record, run), folder);
  if (earlier && run.config.privacy) refuse_other_records(run, folder);
  resume_plan.ledger = open_ledger(run, folder, found);
  if (earlier) take_up(resume_plan, run, folder, *earlier);
  if (resume_plan.ledger && !resume_plan.finished_at) keep_to_budget(resume_plan, run, folder);
  return resume_plan;
}

void restore_optimizer(const Run& run, Engine& engine, const Checkpoint& checkpoint) {
  run.ranks.together([&] {
    Staging staging(engine.device(), engine.kernels());
    for (const Field field : std::span(saved_fields).subspan(1, moments_of(run.config.optimizer))) {
      const ParamSource source = checkpoint.source(field);
      for (const int unit : engine.store().units()) {
        for (const Slice& slice : engine.store().slices(unit, Part::trained)) {
          const ParamSpec& spec = engine.rank_plan().decoder.parameters[slice.param];
          staging.write(slice, field, [&](Range elements, float* out) { source(spec, elements, out); });
        }
      }
    }
  });
  engine.optimizer().set_state(checkpoint.info().state);
}

}  // namespace trainer
