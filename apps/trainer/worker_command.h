#pragma once

#include <CLI/CLI.hpp>
#include <functional>

namespace trainer {

struct RunConfig;
struct Worker;
using WorkerAction = std::function<void(Worker&, const RunConfig&)>;

/// Adds a command with --config and --set that runs on every rank of a job. An error on any rank ends all of them.
CLI::App& add_worker_command(CLI::App& app, const std::string& name, const std::string& help, WorkerAction action);

}  // namespace trainer
