#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/files.h"
#include "config/run_config.h"

namespace trainer {

constexpr int most_ranks = 1 << 16;

struct Host {
  std::string name;
  std::optional<int> slots;  ///< the most ranks that it takes
  bool operator==(const Host&) const = default;
};

/// Lines of "NAME" or "NAME slots=N", with # for comments. A name that is repeated has a slot for each line.
std::vector<Host> read_hostfile(const fs::path& file);

/// All that the command line of mpirun depends on.
struct Launch {
  fs::path mpirun;
  std::vector<std::string> rank_command;
  std::optional<int> ranks;  ///< as the user asked
  std::vector<Host> hosts;   ///< from a hostfile
  int slurm_nodes = 0;       ///< of the allocation that this process runs in
  int gpus = 0;              ///< on this host, which stands for the others
  int sockets = 1;
  bool as_root = false;
  std::string shared_memory = "sm";    ///< what this Open MPI calls that transport
  std::vector<std::string> variables;  ///< the names in the environment
};

/// Unless told otherwise, each host gets a rank for each of its slots, else for each GPU, else for each socket; in the
/// last case the total is rounded up to what the config's parallelism needs.
std::vector<std::string> mpirun_command(const Launch& launch, const RunConfig& config);

}  // namespace trainer
