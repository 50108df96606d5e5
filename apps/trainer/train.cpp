#include "base/error.h"
#include "base/signals.h"
#include "commands.h"
#include "failure.h"
#include "train/training.h"
#include "worker_command.h"

namespace trainer {

void add_train_command(CLI::App& app) {
  const auto restart = std::make_shared<bool>(false);
  const auto profile = std::make_shared<bool>(false);
  const auto action = [restart, profile](Worker& worker, const RunConfig& config) {
    if (*profile && config.privacy) {
      throw SettingError("privacy",
                         "forbids --profile, whose timings and shapes reveal the batch; use trainer "
                         "compare --profile, which profiles it on made-up records");
    }
    const Outcome outcome = train(worker, config, *restart ? Rerun::restart : Rerun::resume, *profile);
    if (outcome == Outcome::stopped_early) throw Exit{exit_status::stopped_early};
  };
  CLI::App& command = add_worker_command(app, "train", "Trains, or resumes; this is the default command", action);
  command.add_flag("--restart", *restart, "Moves an earlier run in the output folder to OUTPUT.old-N, and starts anew");
  command.add_flag("--profile", *profile,
                   "Times the third step, prints where the time went, and writes OUTPUT/profile.json");
  command.preparse_callback([](size_t) { stop_signals::exit_with(exit_status::stopped_early); });
}

}  // namespace trainer
