#include "train/training.h"

#include <chrono>
#include <utility>

#include "base/log.h"
#include "config/describe.h"
#include "data/sampler.h"
#include "report/metrics.h"
#include "train/results.h"

namespace trainer {
namespace {

using Clock = std::chrono::steady_clock;

/// The loop. Step k + 1 is queued before step k's result is read, so the device never waits for the host.
class Training {
 public:
  explicit Training(Session& session)
      : session_(session),
        config_(session.config),
        sampler_(session.data.train->size(), session.recipe.batch_size, config_.data.shuffle, config_.train.seed),
        steps_(config_.train.steps ? *config_.train.steps
                                   : static_cast<int64_t>(std::ceil(*config_.train.epochs *
                                                                    static_cast<double>(sampler_.steps_per_epoch())))) {
    if (session.ranks.leads()) metrics_.emplace(fs::path(config_.output) / "metrics.jsonl");
  }

  void run() {
    last_end_ = Clock::now();
    for (int64_t step = 1; step <= steps_; ++step) {
      queue(step);
      const bool evaluates = step == steps_ || (config_.train.eval_every && step % *config_.train.eval_every == 0);
      while (session_.engine->unfinished() > (evaluates ? 0 : 1)) finish_step();
      if (evaluates) evaluate();
    }
  }

 private:
  double rate(int64_t step) const { return learning_rate(config_.optimizer, step - 1, steps_); }

  void queue(int64_t step) {
    std::vector<Sequence> sequences;
    for (const int64_t index : sampler_.batch(step - 1)) sequences.push_back(session_.data.train->sequence(index));
    session_.engine->train(sequences, step - 1, rate(step));
  }

  void finish_step() {
    const StepResult result = session_.engine->finish();
    const Clock::time_point now = Clock::now();
    StepMetrics row{.step = ++finished_,
                    .loss = result.loss(),
                    .grad_norm = result.state.gradient_norm,
                    .lr = rate(finished_),
                    .tokens = result.tokens,
                    .seconds = std::chrono::duration<double>(now - std::exchange(last_end_, now)).count(),
                    .peak_memory = session_.ranks.largest({session_.device->peak_memory()}).front(),
                    .skipped = result.state.skipped != 0};
    if (session_.recipe.type == DType::fp16) row.loss_scale = result.state.loss_scale;
    if (metrics_) metrics_->add_step(row);
    log::info("step {}/{}  loss {:.4f}  {:.0f} tokens/s", row.step, steps_, row.loss,
              static_cast<double>(row.tokens) / row.seconds);
    check_health(row);
  }

  /// The device has already kept a step that is not finite from the weights. In fp16 that is how the loss scale is
  /// found.
  void check_health(const StepMetrics& row) {
    skipped_ += row.skipped ? 1 : 0;
    if (!row.skipped || row.loss_scale.value_or(1) > 1) return;
    if (row.loss_scale) {
      throw Error(
          "step {} overflowed fp16 with the loss scale down to 1, after {} skipped steps; use train.precision: bf16, "
          "or a lower optimizer.lr",
          row.step, skipped_);
    }
    throw Error("step {} has loss {} and gradient norm {}; lower optimizer.lr, or add optimizer.warmup", row.step,
                row.loss, row.grad_norm);
  }

  void evaluate() {
    if (!session_.data.validation) return;
    const double loss = session_.evaluate(*session_.data.validation).loss;
    if (metrics_) metrics_->add_evaluation(finished_, loss);
    log::info("step {}  validation loss {:.4f}  perplexity {:.2f}", finished_, loss, std::exp(loss));
    last_end_ = Clock::now();
  }

  Session& session_;
  const RunConfig& config_;
  Sampler sampler_;
  int64_t steps_;
  int64_t finished_ = 0;
  int64_t skipped_ = 0;
  Clock::time_point last_end_;
  std::optional<MetricsFile> metrics_;
};

}  // namespace

void train(Session& session) {
  session.prepare(Splits::both);
  const fs::path output = session.config.output;
  ParamSource initial;
  session.ranks.together([&] {
    initial = initial_weights(session.model, session.parameters(), session.config.train.seed);
    if (!session.ranks.leads()) return;
    if (fs::exists(output / result_name(session.config)))
      throw SettingError("output", "is {}, which already holds a model", output.string());
    fs::create_directories(output);
    write_atomically(output / "config.yaml", to_yaml(session.config));
  });
  if (session.model.description.has_dropout) {
    log::info("model.dropout ({}) replaces the dropout rates of config.json.", session.config.model.dropout);
  }
  session.start(initial);
  Training(session).run();
  export_result(session, output / result_name(session.config), initial);
  log::info("The model is in {}.", (output / result_name(session.config)).string());
}

}  // namespace trainer
