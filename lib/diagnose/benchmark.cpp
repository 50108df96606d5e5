#include "diagnose/benchmark.h"

#include <chrono>

#include "config/describe.h"
#include "diagnose/profiling.h"
#include "inputs/privacy_rules.h"
#include "planner/plan_text.h"
#include "run/batches.h"
#include "run/run.h"

namespace trainer {
namespace {

using Clock = std::chrono::steady_clock;

void prepare_without_data(Session& session) {
  session.ranks.together([&] { check_privacy(session.config); });
  // The noise for a budget depends on the number of records, and its size does not change what a step costs.
  if (std::optional<PrivacyConfig>& privacy = session.config.privacy) {
    privacy->noise_multiplier = privacy->noise_multiplier.value_or(1);
    privacy->epsilon.reset();
  }
  session.open_hardware();
  once_per_cache(session.ranks, session.on_host,
                 [&] { session.model = open_model(session.config.model, Fetch::everything); });
  session.settle(/*trains=*/true);
}

/// As in training, a step is queued before the last one's result is read.
void take_steps(Session& session, const Trial& trial, Measurement& measurement) {
  const int64_t steps = Trial::warmup_steps + trial.timed_steps;
  const bool has_data = session.data.train.has_value();
  const int64_t whole_run = std::max(steps, has_data ? count_steps(session) : session.config.train.steps.value_or(0));
  const Batches batches = has_data ? epoch_batches(session) : made_up_batches(session.recipe);
  Engine& engine = *session.engine;
  const auto queue = [&](int64_t step) {
    engine.train(batches(step), step, learning_rate(session.config.optimizer, step, whole_run));
  };
  Clock::time_point start;
  int64_t tokens = 0;
  queue(0);
  for (int64_t done = 1; done <= steps; ++done) {
    if (done < steps) queue(done);
    const StepResult result = engine.finish();
    if (done == Trial::warmup_steps) start = Clock::now();
    if (done > Trial::warmup_steps) tokens += result.tokens;
    if (has_data) measurement.loss = result.loss();
  }
  const double seconds = std::chrono::duration<double>(Clock::now() - start).count();
  if (trial.profiles) {
    const std::vector<Sequence> batch = batches(steps);
    const Profile profile = profile_together(*session.profiler, session.ranks, [&] { engine.train(batch, steps, 0); });
    engine.finish();
    measurement.profile = profile_report(profile, session.ranks, steps + 1);
  }
  engine.drain();
  measurement.step_seconds = seconds / static_cast<double>(trial.timed_steps);
  measurement.tokens_per_second = static_cast<double>(tokens) / seconds;
  measurement.peak_memory = session.ranks.largest({session.device->peak_memory()}).front();
}

Measurement planned(const Plan& plan, const RunConfig& requested) {
  Measurement measurement{.layout = settings_text(plan), .planned_memory = plan.forecast.peak()};
  const auto before = flatten(requested);
  for (const auto& [key, value] : flatten(plan.config)) {
    const bool was_open = before.contains(key) && (before.at(key) == "auto" || before.at(key) == "null");
    if (was_open && before.at(key) != value && key != "privacy.noise_multiplier") measurement.chosen[key] = value;
  }
  return measurement;
}

Measurement too_large(Session& session, const RunConfig& requested, const std::string& reason) {
  if (!session.ranks.leads()) return {};  // The others may not have opened the model.
  RunConfig config = requested;
  adopt_adapter(config, session.model);
  const Recipe recipe = settle_recipe(config, session.model.description.architecture, session.hardware, true);
  Measurement measurement = planned(best_plan(config, recipe, session.hardware), requested);
  measurement.status = Measurement::Status::does_not_fit;
  measurement.reason = reason;
  return measurement;
}

}  // namespace

void fill_caches(const RunConfig& config, const Trial& trial) {
  ModelInputs model = open_model(config.model, Fetch::everything);
  if (!trial.made_up_data && !config.privacy) open_data(config, model, Splits::both);
}

Measurement measure(Session& session, Trial trial) {
  const RunConfig requested = session.config;
  try {
    trial.made_up_data || requested.privacy ? prepare_without_data(session) : session.prepare(Splits::both);
  } catch (const SettingError& error) {
    if (lacks_memory(error)) return too_large(session, requested, error.what());
    return {.status = Measurement::Status::refused, .reason = error.what()};
  }
  ParamSource initial;
  session.ranks.together([&] { initial = initial_weights(session.model, session.parameters(), session.recipe.seed); });
  session.profiles = trial.profiles;
  session.start(initial);
  Measurement measurement = planned({session.config, session.layout, session.forecast, true}, requested);
  take_steps(session, trial, measurement);
  return measurement;
}

}  // namespace trainer
