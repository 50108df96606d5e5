#pragma once

namespace trainer {

/// In a rank of `trainer launch`, binds the process to its share of the affinity mask that it inherits: unlike mpirun's
/// binding, that is right under taskset, in a cpuset, and on hosts that differ. If there are too few cores, it stays
/// unbound, and is set to use one thread and to yield while it waits. Call this before MPI or any thread pool starts.
void take_share_of_cores();

}  // namespace trainer
