#include <iostream>

#include "commands.h"
#include "config/describe.h"
#include "config_command.h"

namespace trainer {

void add_check_command(CLI::App& app) {
  add_config_command(app, "check", "Checks a config, and prints it with extends, --set and the defaults applied",
                     [](const LoadedConfig& loaded) { std::cout << to_yaml(loaded.config); });
}

}  // namespace trainer
