#pragma once

#include <CLI/CLI.hpp>
#include <optional>
#include <string>
#include <vector>

#include "config/load.h"

namespace trainer {

/// Where a command starts its ranks.
struct LaunchFlags {
  std::optional<int> ranks;
  std::optional<std::string> hostfile;
};

/// Adds --ranks and --hostfile. `flags` outlives the command.
void add_launch_flags(CLI::App& command, LaunchFlags& flags);

/// The arguments with which `command` loads the same config again.
std::vector<std::string> config_arguments(const std::string& command, const LoadedConfig& loaded);

/// The command line of mpirun that runs this program with `arguments` on each rank.
std::vector<std::string> launch_command(const LaunchFlags& flags, const std::vector<std::string>& arguments,
                                        const RunConfig& config);

}  // namespace trainer
