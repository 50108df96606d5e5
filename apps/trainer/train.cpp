#include "base/error.h"
#include "base/signals.h"
#include "commands.h"
#include "failure.h"
#include "session_command.h"
#include "train/training.h"

namespace trainer {

void add_train_command(CLI::App& app) {
  const auto restart = std::make_shared<bool>(false);
  const auto profile = std::make_shared<bool>(false);
  const auto action = [restart, profile](Session& session) {
    if (*profile && session.config.privacy) {
      throw SettingError("privacy",
                         "forbids --profile, whose timings and shapes reveal the batch; use trainer "
                         "compare --profile, which profiles it on made-up records");
    }
    session.profiles = *profile;
    const Outcome outcome = train(session, *restart ? Rerun::restart : Rerun::resume);
    if (outcome == Outcome::stopped_early) throw Exit{exit_status::stopped_early};
  };
  CLI::App& command = add_session_command(app, "train", "Trains, or resumes; this is the default command", action);
  command.add_flag("--restart", *restart, "Moves an earlier run in the output folder to OUTPUT.old-N, and starts anew");
  command.add_flag("--profile", *profile,
                   "Times the third step, prints where the time went, and writes OUTPUT/profile.json");
  command.preparse_callback([](size_t) { stop_signals::exit_with(exit_status::stopped_early); });
}

}  // namespace trainer
