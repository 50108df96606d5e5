#include "launch/launch.h"

#include <unistd.h>

#include <iostream>
#include <set>

#include "base/machine.h"
#include "commands.h"
#include "config/spelling.h"
#include "config_command.h"
#include "device/cores.h"
#include "failure.h"
#include "installation.h"
#include "launch/plan.h"
#include "launch/process.h"

namespace trainer {
namespace {

struct Flags : LaunchFlags {
  bool dry_run = false;
};

Launch launch_here(const LaunchFlags& flags) {
  Launch launch{.mpirun = mpirun_path(), .ranks = flags.ranks, .as_root = geteuid() == 0};
  if (mpi_version().starts_with("Open MPI v4")) launch.shared_memory = "vader";
  if (flags.hostfile) launch.hosts = read_hostfile(*flags.hostfile);
  if (const char* nodes = std::getenv("SLURM_JOB_NUM_NODES")) launch.slurm_nodes = parse_whole(nodes).value_or(0);
  if (!flags.ranks) launch.gpus = count_gpus();
  std::set<int> sockets;
  for (const Core& core : cores_of(machine::allowed_cpus())) sockets.insert(core.socket);
  launch.sockets = std::ssize(sockets);
  for (char** entry = environ; *entry != nullptr; ++entry) {
    launch.variables.emplace_back(*entry, std::string_view(*entry).find('='));
  }
  return launch;
}

}  // namespace

void add_launch_flags(CLI::App& command, LaunchFlags& flags) {
  command.add_option("--ranks", flags.ranks, "How many, over all hosts; by default one a GPU, or one a CPU socket")
      ->check(CLI::Range(1, most_ranks));
  command.add_option("--hostfile", flags.hostfile, "Lines of NAME or NAME slots=N")->type_name("FILE");
}

std::vector<std::string> config_arguments(const std::string& command, const LoadedConfig& loaded) {
  // Flag and value are one word, so that mpirun cannot take a value for its own ":".
  std::vector<std::string> arguments{command, "--config=" + loaded.file.string()};
  for (const std::string& assignment : loaded.overrides) arguments.push_back("--set=" + assignment);
  return arguments;
}

std::vector<std::string> launch_command(const LaunchFlags& flags, const std::vector<std::string>& arguments,
                                        const RunConfig& config) {
  Launch launch = launch_here(flags);
  launch.rank_command = {fs::read_symlink("/proc/self/exe")};
  launch.rank_command.insert(launch.rank_command.end(), arguments.begin(), arguments.end());
  return mpirun_command(launch, config);
}

void add_launch_command(CLI::App& app) {
  const auto flags = std::make_shared<Flags>();
  const auto action = [flags, &app](const LoadedConfig& loaded) {
    if (std::getenv("OMPI_COMM_WORLD_RANK") != nullptr) {
      throw InputError("launch starts mpirun itself; under mpirun, run trainer --config {}", loaded.file.string());
    }
    std::vector<std::string> arguments = config_arguments("train", loaded);
    for (const std::string& other : app.get_subcommand("launch")->remaining()) arguments.push_back(other);
    const std::vector<std::string> command = launch_command(*flags, arguments, loaded.config);
    if (!flags->dry_run) throw Exit{run_mpirun(command)};
    for (const std::string& word : command) std::cout << word << '\n';
  };
  CLI::App& command = add_config_command(app, "launch", "Checks a config, then trains on several ranks", action);
  add_launch_flags(command, *flags);
  command.add_flag("--dry-run", flags->dry_run,
                   "Prints mpirun's command line, a word on each line, and starts nothing");
  command.allow_extras()->footer("Other flags go to `trainer train`.");
}

}  // namespace trainer
