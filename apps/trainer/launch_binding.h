#pragma once

#include <span>
#include <vector>

/// How the ranks on a host share its cores. Each rank takes its share itself, out of the affinity mask that it
/// inherits: unlike mpirun's binding, that is right under taskset, in a cpuset, and on hosts that differ.
namespace trainer {

/// `trainer launch` sets this in the environment of its ranks.
constexpr const char* share_cores_variable = "TRAINER_SHARE_CORES";

struct Core {
  int socket = 0;
  std::vector<int> cpus;  ///< its hardware threads
};

/// The physical cores in this process's affinity mask, socket by socket.
std::vector<Core> allowed_cores();

/// The CPUs of one of a host's ranks: a run of whole cores. The ranks' runs do not overlap, differ by at most one core
/// and hold `budget` cores in all. Empty if there are more ranks than that.
std::vector<int> share_of(std::span<const Core> cores, int budget, int rank, int ranks);

/// In a rank of `trainer launch`, binds the process to its share. If there are too few cores, it stays unbound, and is
/// set to use one thread and to yield while it waits. Call this before MPI or any thread pool starts.
void take_share_of_cores();

}  // namespace trainer
