#include "launch/binding.h"

#include <cstdlib>

#include "base/machine.h"
#include "device/cores.h"

namespace trainer {

void take_share_of_cores() {
  const char* rank = std::getenv("OMPI_COMM_WORLD_LOCAL_RANK");
  const char* ranks = std::getenv("OMPI_COMM_WORLD_LOCAL_SIZE");
  if (std::getenv(share_cores_variable) == nullptr || rank == nullptr || ranks == nullptr) return;
  const std::vector<int> cpus =
      share_of(cores_of(machine::allowed_cpus()), machine::usable_cores(), std::stoi(rank), std::stoi(ranks));
  if (cpus.empty()) {
    setenv("OMPI_MCA_mpi_yield_when_idle", "1", /*replace=*/0);
    setenv("OMP_NUM_THREADS", "1", /*replace=*/0);
    return;
  }
  bind_process(cpus);
}

}  // namespace trainer
