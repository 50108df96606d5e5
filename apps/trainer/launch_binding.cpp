#include "launch_binding.h"

#include <sched.h>

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>

#include "base/log.h"
#include "base/machine.h"
#include "base/sizes.h"

namespace trainer {

std::vector<Core> allowed_cores() {
  std::map<std::pair<int, int>, std::vector<int>> cpus_by_core;
  for (const int cpu : machine::allowed_cpus()) {
    const auto first_number = [cpu](const char* name, int otherwise) {
      int value = 0;
      std::ifstream in(std::format("/sys/devices/system/cpu/cpu{}/topology/{}", cpu, name));
      return in >> value ? value : otherwise;
    };
    cpus_by_core[{first_number("physical_package_id", 0), first_number("thread_siblings_list", cpu)}].push_back(cpu);
  }
  std::vector<Core> cores;
  cores.reserve(cpus_by_core.size());
  for (const auto& [core, cpus] : cpus_by_core) cores.push_back({core.first, cpus});
  return cores;
}

std::vector<int> share_of(std::span<const Core> cores, int budget, int rank, int ranks) {
  std::vector<int> cpus;
  if (ranks > budget) return cpus;
  const int64_t first = even_part(std::ssize(cores), ranks, rank).begin;
  for (const Core& core : cores.subspan(first, even_part(budget, ranks, rank).size())) {
    cpus.insert(cpus.end(), core.cpus.begin(), core.cpus.end());
  }
  return cpus;
}

void take_share_of_cores() {
  const char* rank = std::getenv("OMPI_COMM_WORLD_LOCAL_RANK");
  const char* ranks = std::getenv("OMPI_COMM_WORLD_LOCAL_SIZE");
  if (std::getenv(share_cores_variable) == nullptr || rank == nullptr || ranks == nullptr) return;
  const std::vector<int> cpus = share_of(allowed_cores(), machine::usable_cores(), std::stoi(rank), std::stoi(ranks));
  if (cpus.empty()) {
    setenv("OMPI_MCA_mpi_yield_when_idle", "1", /*replace=*/0);
    setenv("OMP_NUM_THREADS", "1", /*replace=*/0);
    return;
  }
  cpu_set_t mask;
  CPU_ZERO(&mask);
  for (const int cpu : cpus) CPU_SET(cpu, &mask);
  if (sched_setaffinity(0, sizeof mask, &mask) != 0) log::warning("cannot bind to cores: {}", std::strerror(errno));
}

}  // namespace trainer
