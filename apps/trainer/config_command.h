#pragma once

#include <CLI/CLI.hpp>
#include <functional>

#include "config/load.h"

namespace trainer {

/// Adds a command with --config and --set, and returns it, for flags of its own. `action` gets the checked config.
/// A SettingError that it throws is reported with the file and line of its key.
CLI::App& add_config_command(CLI::App& app, const std::string& name, const std::string& help,
                             std::function<void(const LoadedConfig&)> action);

}  // namespace trainer
