#include "train/resuming.h"

#include <cmath>

#include "base/log.h"
#include "data/sampler.h"
#include "train/results.h"

namespace trainer {
namespace {

int64_t count_steps(const Session& session) {
  const TrainConfig& train = session.config.train;
  if (train.steps) return *train.steps;
  const Sampler sampler(session.data.train->size(), session.recipe.batch_size, false, 0);
  return static_cast<int64_t>(std::ceil(*train.epochs * static_cast<double>(sampler.steps_per_epoch())));
}

void refuse_if_any(const std::vector<std::string>& differences, const RunFolder& folder) {
  if (differences.empty()) return;
  std::string lines;
  for (const std::string& line : differences) lines += std::format("  {}\n", line);
  throw SettingError("output",
                     "is {}, which holds another experiment:\n{}Choose another output, or add --restart, which keeps "
                     "the old folder as {}.old-N",
                     folder.path().string(), lines, fs::canonical(folder.path()).filename().string());
}

void refuse_to_move_inputs(const RunConfig& config, const RunFolder& folder) {
  std::vector<std::string> needed{fs::current_path(), config.model.path, config.model.tokenizer.value_or("")};
  for (const auto& paths : {config.data.train, config.data.validation}) {
    needed.insert(needed.end(), paths.begin(), paths.end());
  }
  const std::string inside = fs::canonical(folder.path()) / "";
  for (const std::string& path : needed) {
    std::error_code ignored;
    if (path.empty() || !(fs::weakly_canonical(expand_home(path), ignored) / "").string().starts_with(inside)) continue;
    throw SettingError("output", "is {}, which --restart would move, but the run needs {} in it; choose another output",
                       folder.path().string(), path);
  }
}

void prepare_as_recorded(Session& session, const RunRecord& record, const RunFolder& folder) {
  adopt_experiment(session.config, record);
  session.ranks.together([&] { refuse_if_any(evident_differences(record, session.config), folder); });
  const RunConfig with_open_layout = session.config;
  adopt_layout(session.config, record, session.ranks.size());
  try {
    session.prepare(Splits::both);
  } catch (const SettingError& error) {
    if (error.key() != "memory.limit") throw;
    // There may be less memory than last time.
    session.config = with_open_layout;
    session.prepare(Splits::both);
  }
}

void announce_resume(const Course& course, const OptimizerConfig& optimizer) {
  const CheckpointInfo& info = course.checkpoint->info();
  log::info("Resuming from {}.", course.checkpoint->folder().string());
  const int64_t planned = std::stoll(info.notes.at("steps"));
  if (planned == course.steps || info.step == course.steps) return;
  const double before = learning_rate(optimizer, std::min(info.step, planned - 1), planned);
  const double now = learning_rate(optimizer, info.step, course.steps);
  log::info(
      "The run now has {} steps instead of {}, so the learning rate {}.", course.steps, planned,
      before == now ? std::format("stays at {:.3g}", now) : std::format("changes from {:.3g} to {:.3g}", before, now));
}

void find_checkpoint(Course& course, const Session& session, const RunFolder& folder, const EarlierRun& earlier) {
  course.checkpoint = folder.resume_point();
  if (!course.checkpoint && earlier.result_step) {
    throw SettingError("output",
                       "is {}, which finished at step {} and has no whole checkpoint to go on from; train {} into "
                       "another output, or add --restart",
                       folder.path().string(), *earlier.result_step,
                       (folder.path() / result_name(session.config)).string());
  }
  if (!course.checkpoint) return log::warning("No checkpoint is whole, so the run starts over.");
  const CheckpointInfo& info = course.checkpoint->info();
  refuse_if_any(record_differences({info.config, info.notes}, course.record), folder);
  if (info.step > course.steps) {
    throw SettingError(session.config.train.steps ? "train.steps" : "train.epochs",
                       "ends the run at step {}, but {} has reached step {}; raise it, or add --restart", course.steps,
                       folder.path().string(), info.step);
  }
  announce_resume(course, session.config.optimizer);
}

}  // namespace

Course set_course(Session& session, RunFolder& folder, Rerun rerun) {
  const RunConfig requested = session.config;
  // A new folder is made only once the config has proved sound.
  std::optional<EarlierRun> earlier = folder.exists() ? folder.claim() : std::nullopt;
  if (earlier && rerun == Rerun::resume) {
    prepare_as_recorded(session, earlier->record, folder);
  } else {
    session.prepare(Splits::both);
  }
  Course course{.steps = count_steps(session)};
  course.record = record_of(session, requested, course.steps);

  earlier = folder.claim();
  if (!earlier) return course;
  if (rerun == Rerun::restart) {
    session.ranks.together([&] { refuse_to_move_inputs(session.config, folder); });
    folder.move_aside();
    return course;
  }
  refuse_if_any(record_differences(earlier->record, course.record), folder);
  if (earlier->result_step >= course.steps) {
    course.finished_at = earlier->result_step;
  } else {
    find_checkpoint(course, session, folder, *earlier);
  }
  return course;
}

void restore(Session& session, const Checkpoint& checkpoint, const ParamSource& initial) {
  session.start(checkpoint.weights(initial));
  Engine& engine = *session.engine;
  session.ranks.together([&] {
    Staging staging(engine.device(), engine.kernels());
    for (const Field field : std::span(saved_fields).subspan(1, moments_of(session.config.optimizer))) {
      const ParamSource source = checkpoint.source(field);
      for (const int unit : engine.store().units()) {
        for (const Slice& slice : engine.store().slices(unit, Part::trained)) {
          const ParamSpec& spec = engine.blueprint().decoder.parameters[slice.param];
          staging.write(slice, field, [&](Range elements, float* out) { source(spec, elements, out); });
        }
      }
    }
  });
  engine.optimizer().set_state(checkpoint.info().state);
}

}  // namespace trainer
