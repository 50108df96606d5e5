#pragma once

#include <CLI/CLI.hpp>
#include <functional>

namespace trainer {

class Session;

/// Adds a command with --config and --set that runs on every rank of a job. An error on any rank ends all of them.
CLI::App& add_session_command(CLI::App& app, const std::string& name, const std::string& help,
                              std::function<void(Session&)> action);

}  // namespace trainer
