#include "train/loop.h"

#include <cmath>
#include <utility>

#include "base/log.h"
#include "base/signals.h"
#include "checkpoint/history.h"
#include "checkpoint/saver.h"
#include "privacy/accountant.h"
#include "train/batches.h"
#include "train/budget.h"
#include "train/narrator.h"
#include "train/profiling.h"
#include "train/results.h"

namespace trainer {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

bool falls_on(int64_t step, const std::optional<int64_t>& every) { return every && step % *every == 0; }

class Loop {
 public:
  Loop(Session& session, const RunFolder& folder, const Course& course, Clock::time_point began)
      : session_(session),
        engine_(*session.engine),
        config_(session.config),
        folder_(folder),
        course_(course),
        batches_(course.ledger ? poisson_batches(session, course.ledger->mechanism().rate) : epoch_batches(session)),
        ledger_(course.ledger),
        now_(course.checkpoint ? course.checkpoint->info() : CheckpointInfo{}),
        began_(began),
        narrator_(session, folder, course),
        saver_({folder.checkpoints(), config_.checkpoint.kept_while_running(), engine_.blueprint().decoder.parameters,
                moments_of(config_.optimizer), [this] { before_commit(); }},
               engine_.store(), engine_.device(), engine_.kernels(), session.ranks) {
    now_.config = course.record.config;
    now_.notes = course.record.notes;
    session.ranks.together([&] {
      if (!session.ranks.leads()) return;
      if (ledger_) {
        const int64_t last = ledger_->steps + course.last_step - now_.step;
        epsilon_.emplace(ledger_->mechanism(), last, ledger_->delta);
      }
      const auto history = read_history(folder.checkpoints());
      if (const ListedCheckpoint* best = best_of(history)) best_loss_ = *best->info.validation_loss;
    });
  }

  /// Step k + 1 is queued before step k's result is read, so the device never waits for the host.
  CheckpointInfo run() {
    begin();
    for (int64_t step = now_.step + 1; step <= course_.last_step && !stops_; ++step) {
      queue(step);
      finish_steps(1);
      saver_.poll();
      if (step == course_.last_step || falls_on(step, config_.train.eval_every)) {
        evaluate_and_save(step);
      } else {
        save_if_due(step, Occasion::plain);
      }
    }
    end();
    return now_;
  }

 private:
  /// What may call for a checkpoint between the regular ones.
  enum class Occasion {
    plain,
    best_loss,
    release,  ///< a private run is about to pay for its steps, which a kill must then not lose
  };

  struct Verdict {
    std::optional<double> loss;
    bool is_best = false;  ///< the lowest so far, which only the leader knows
  };

  /// Evaluates the starting weights, or those of a run that ended between its last checkpoint and its result.
  void begin() {
    if (now_.step == 0 && config_.train.eval_every) narrator_.evaluation(0, validation_loss());
    if (now_.step == course_.last_step && !now_.validation_loss) tell(evaluate());
    last_save_ = Clock::now();
  }

  void end() {
    finish_steps(0);
    saver_.finish();
    narrator_.end();
    if (now_.skipped_steps > 0) {
      log::info("{} of {} steps overflowed fp16 and were skipped.", now_.skipped_steps, now_.step);
    }
    note_ledger();
  }

  double rate(int64_t step) const { return learning_rate(config_.optimizer, step - 1, course_.steps); }

  void queue(int64_t step) {
    const auto train_step = [&] { engine_.train(batches_(step - 1), step - 1, rate(step)); };
    const bool is_profiled =
        session_.profiler && step == std::min(course_.steps_done() + profiled_step, course_.last_step);
    if (!is_profiled) return train_step();
    finish_steps(0);
    profile_step(*session_.profiler, session_.ranks, folder_.path(), step, train_step);
  }

  void finish_steps(int64_t leave_unfinished) {
    while (engine_.unfinished() > leave_unfinished) count(engine_.finish());
  }

  void count(const StepResult& result) {
    ++now_.step;
    now_.state = result.state;
    now_.validation_loss.reset();
    if (ledger_) {
      ++ledger_->steps;
      if (epsilon_) ledger_->epsilon = epsilon_->after(ledger_->steps);
      return narrator_.private_step(now_.step, rate(now_.step), ledger_->epsilon);
    }
    narrator_.step(now_.step, rate(now_.step), result);
    if (result.state.skipped != 0) note_skipped(result);
  }

  /// The device has already kept a step that is not finite from the weights. In fp16 that is how the loss scale is
  /// found.
  void note_skipped(const StepResult& result) {
    ++now_.skipped_steps;
    if (session_.recipe.type == DType::fp16) {
      if (result.state.loss_scale > 1) return;
      give_up(
          std::format("step {} overflowed fp16 with the loss scale down to 1, after {} skipped steps; use "
                      "train.precision: bf16, or a lower optimizer.lr",
                      now_.step, now_.skipped_steps));
    }
    give_up(std::format("step {} has loss {} and gradient norm {}; lower optimizer.lr, or add optimizer.warmup",
                        now_.step, result.loss(), double{result.state.gradient_norm}));
  }

  /// Every rank comes here at the same step, so a checkpoint that is on its way can still be finished.
  [[noreturn]] void give_up(const std::string& reason) {
    saver_.finish();
    narrator_.end();
    throw Error("{}", reason);
  }

  std::optional<double> validation_loss() {
    finish_steps(0);
    if (!session_.data.validation) return {};
    return session_.evaluate(*session_.data.validation).loss;
  }

  Verdict evaluate() {
    const std::optional<double> loss = validation_loss();
    if (!loss || !std::isfinite(*loss)) return {loss};
    now_.validation_loss = loss;
    return {loss, session_.ranks.leads() && *loss < std::exchange(best_loss_, std::min(best_loss_, *loss))};
  }

  void tell(const Verdict& verdict) {
    const std::optional<double>& loss = verdict.loss;
    narrator_.evaluation(now_.step, loss);
    if (!loss || std::isfinite(*loss)) return;
    give_up(
        std::format("step {} has validation loss {}; lower optimizer.lr, or add optimizer.warmup", now_.step, *loss));
  }

  /// A private run tells nothing until the steps behind it are saved and paid for.
  void evaluate_and_save(int64_t step) {
    const Verdict verdict = evaluate();
    if (ledger_) {
      save_if_due(step, Occasion::release);
      pay();
      tell(verdict);
    } else {
      tell(verdict);
      save_if_due(step, verdict.is_best ? Occasion::best_loss : Occasion::plain);
    }
  }

  bool wants_checkpoint(int64_t step, Occasion occasion) const {
    const CheckpointConfig& checkpoint = config_.checkpoint;
    if (occasion == Occasion::release && step < course_.last_step) return true;
    if (!checkpoint.every_steps && !checkpoint.every_seconds) return false;
    return step == course_.last_step || occasion == Occasion::best_loss || falls_on(step, checkpoint.every_steps) ||
           (!saver_.is_busy() && seconds_since(last_save_) >= checkpoint.every_seconds.value_or(INFINITY));
  }

  bool wants_to_stop() const {
    return stop_signals::received() || seconds_since(began_) >= config_.train.time_limit.value_or(INFINITY);
  }

  /// Also decides whether the run stops here. Signals and clocks differ between ranks, so what any of them wants, all
  /// do.
  void save_if_due(int64_t step, Occasion occasion) {
    const std::vector<int64_t> votes =
        session_.ranks.largest({wants_to_stop() ? 1 : 0, wants_checkpoint(step, occasion) ? 1 : 0});
    stops_ = votes[0] != 0;
    if (stops_ || votes[1] != 0) save();
  }

  void save() {
    finish_steps(0);
    engine_.drain();
    // The checkpoint before may still be reading the notes.
    saver_.finish();
    note_ledger();
    saver_.start(now_);
    last_save_ = Clock::now();
  }

  void note_ledger() {
    if (!ledger_) return;
    now_.notes[ledger_note] = ledger_->to_json();
    now_.notes[privacy_statement_note] = ledger_->statement();
  }

  /// Makes the cost of the steps so far durable, before anything that depends on them is told or exported.
  void pay() {
    saver_.finish();
    folder_.on_leader([&] { folder_.write_ledger(ledger_->to_json()); });
  }

  /// No checkpoint may outlast the metrics of its steps, or appear before they are paid for. A kill between the payment
  /// and the checkpoint loses steps, so the payment comes last.
  void before_commit() const {
    folder_.check_lock();
    narrator_.sync();
    if (course_.ledger) folder_.write_ledger(now_.notes.at(ledger_note));
  }

  Session& session_;
  Engine& engine_;
  const RunConfig& config_;
  const RunFolder& folder_;
  const Course& course_;
  Batches batches_;
  std::optional<Ledger> ledger_;           ///< of a private run, up to the last finished step
  std::optional<RunningEpsilon> epsilon_;  ///< on its leader
  CheckpointInfo now_;                     ///< after the last finished step
  double best_loss_ = INFINITY;
  bool stops_ = false;
  Clock::time_point began_, last_save_;
  Narrator narrator_;
  Saver saver_;
};

}  // namespace

CheckpointInfo run_steps(Session& session, const RunFolder& folder, const Course& course, Clock::time_point began) {
  return Loop(session, folder, course, began).run();
}

}  // namespace trainer
