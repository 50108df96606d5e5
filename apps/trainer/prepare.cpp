#include "commands.h"
#include "config_command.h"
#include "inputs/inputs.h"

namespace trainer {

void add_prepare_command(CLI::App& app) {
  add_config_command(app, "prepare", "Downloads and tokenizes everything, so that training needs no network",
                     [](const LoadedConfig& loaded) { prepare_inputs(loaded.config); });
}

}  // namespace trainer
