#include "train/training.h"

#include <cmath>

#include "base/log.h"
#include "base/signals.h"
#include "train/agreement.h"
#include "train/disk_space.h"
#include "train/loop.h"
#include "train/narrator.h"
#include "train/plan_text.h"
#include "train/results.h"

namespace trainer {
namespace {

void log_parameters(Session& session) {
  std::array<int64_t, 2> all{};  // frozen, trained
  std::array<int64_t, 2> here{};
  for (const ParamSpec& spec : session.parameters()) all.at(spec.trained ? 1 : 0) += spec.size();
  const Store& store = session.engine->store();
  for (const int unit : store.units()) {
    for (const Part::Kind kind : Part::kinds) {
      for (const Slice& slice : store.slices(unit, kind)) {
        const ParamSpec& spec = session.engine->blueprint().decoder.parameters[slice.param];
        // A quantised slice counts bytes.
        const double each = spec.quantised ? static_cast<double>(spec.local_elements().size()) /
                                                 static_cast<double>(Nf4Layout(spec).bytes())
                                           : 1;
        here.at(spec.trained ? 1 : 0) += std::llround(each * static_cast<double>(slice.elements.size()));
      }
    }
  }
  std::string line = std::format("Parameters: {} trained, {} frozen", format_count(all[1]), format_count(all[0]));
  if (session.ranks.size() > 1) {
    line += std::format("; rank 0's shard has {} and {}", format_count(here[1]), format_count(here[0]));
  }
  log::info("{}", line);
}

void log_summary(Session& session, int64_t steps) {
  const RunConfig& config = session.config;
  const Architecture& shape = session.recipe.architecture;
  log::info("Model: {} ({}, {} layers of width {})", config.model.path.empty() ? "new" : config.model.path,
            shape.family, shape.layers, shape.hidden);
  if (session.model.description.has_dropout) {
    log::info("model.dropout ({}) replaces the dropout rates of config.json.", config.model.dropout);
  }
  log_parameters(session);
  log::info("Steps: {}, each of {} {} of up to {} tokens", format_count(steps), session.recipe.batch_size,
            config.privacy ? "records on average," : "sequences", session.recipe.sequence_length);
  const Plan plan{config, session.layout, session.forecast, true};
  log::info("{}", summary_text(plan, session.recipe, session.hardware));
}

void log_memory(const Session& session) {
  const int64_t measured = session.ranks.largest({session.device->peak_memory()}).front();
  log::info("Peak memory: {} measured, {} planned.", format_bytes(measured), format_bytes(session.forecast.peak()));
}

}  // namespace

Outcome train(Session& session, Rerun rerun) {
  const auto began = std::chrono::steady_clock::now();
  require_shared_output(session.ranks, session.config.output);
  RunFolder folder(session.config, session.ranks);
  const Course course = set_course(session, folder, rerun);
  // Only now is it known whether model.path names an adapter.
  const fs::path result = folder.path() / result_name(session.config);
  if (course.finished_at) {
    log::info("This run has already finished, at step {}. Its {} is in {}.", *course.finished_at,
              result_name(session.config), result.string());
    return Outcome::finished;
  }
  check_disk_space(session, folder, {course.steps_done(), course.last_step});

  ParamSource initial;
  session.ranks.together(
      [&] { initial = initial_weights(session.model, session.parameters(), session.config.train.seed); });
  if (course.checkpoint) {
    restore(session, *course.checkpoint, initial);
  } else {
    session.start(initial);
  }
  // Offloading has now claimed its space, perhaps on the same disk.
  if (session.config.memory.offload_path) check_disk_space(session, folder, {course.steps_done(), course.last_step});
  log_summary(session, course.last_step);
  stop_signals::defer();
  folder.begin(course.record);

  const CheckpointInfo reached = run_steps(session, folder, course, began);
  if (reached.step < course.last_step) {
    log::info("Stopped at step {} of {}, with a checkpoint in {}. Run the same command again to go on.", reached.step,
              course.last_step, folder.checkpoints().string());
    return Outcome::stopped_early;
  }
  folder.keep_last_checkpoint();
  folder.expect_result(course.record, course.last_step);
  export_result(session, result, initial, reached);
  if (!session.config.privacy) log_memory(session);
  announce_result(session, result);
  return Outcome::finished;
}

}  // namespace trainer
