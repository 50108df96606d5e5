#pragma once

#include <CLI/CLI.hpp>

namespace trainer {

using AddCommands = void (*)(CLI::App&);

/// Runs the command that the arguments name, or `train` if they name none, and returns the exit status.
int run_program(std::vector<std::string> arguments, AddCommands add_commands);

}  // namespace trainer
