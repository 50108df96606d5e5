#pragma once

#include <CLI/CLI.hpp>
#include <functional>

namespace trainer {

struct RunConfig;
struct Worker;
using WorkerAction = std::function<void(Worker&, const RunConfig&)>;

/// Runs `work` on this rank of a job. An error on any rank ends all of them.
void run_on_worker(double timeout, const std::function<void(Worker&)>& work);

/// Adds a command with --config and --set that runs in that way.
CLI::App& add_worker_command(CLI::App& app, const std::string& name, const std::string& help, WorkerAction action);

}  // namespace trainer
