#include "commands.h"
#include "session_command.h"
#include "train/training.h"

namespace trainer {

void add_train_command(CLI::App& app) {
  add_session_command(app, "train", "Trains; this is the default command", train);
}

}  // namespace trainer
