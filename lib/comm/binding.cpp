#include "comm/binding.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <set>

#include "base/format.h"
#include "base/machine.h"
#include "device/cores.h"
#include "device/gpus.h"

namespace trainer {
namespace {

using CpuLists = std::vector<std::vector<int>>;

bool is_set(const char* variable) { return std::getenv(variable) != nullptr; }

CpuLists gather_cpus(const Ranks& on_host, const std::vector<int>& mine) {
  CpuLists lists;
  std::ranges::transform(on_host.gather(format_cpus(mine)), std::back_inserter(lists), parse_cpus);
  return lists;
}

/// Left to itself, mpirun binds rank i to core i, where NCCL's threads and ours would take turns.
bool is_mpiruns_default(const CpuLists& masks) {
  return is_set("OMPI_COMM_WORLD_RANK") && !is_set(share_cores_variable) &&
         std::ranges::all_of(masks, [](const std::vector<int>& mask) { return cores_of(mask).size() == 1; });
}

void rebind(const CpuLists& masks, const CpuLists& near, int rank) {
  std::set<int> granted;
  bool suits = true;
  for (size_t other = 0; other < masks.size(); ++other) {
    granted.insert(masks[other].begin(), masks[other].end());
    suits = suits && (near[other].empty() || std::ranges::includes(near[other], masks[other]));
  }
  // Only mpirun's own mask is sure to be the job's: that of Slurm's daemon may cover other jobs' cores.
  if (is_mpiruns_default(masks)) {
    for (const int cpu : machine::allowed_cpus(getppid())) granted.insert(cpu);
  } else if (suits) {
    return;
  }
  bind_process(share_near_gpu(cores_of(std::vector(granted.begin(), granted.end())), near, rank));
}

/// Slurm can put each task in a cgroup that shows only its own GPUs, and numbers those from 0. So the same number then
/// means different GPUs. Where CUDA_VISIBLE_DEVICES alone divides them, the numbers differ, and NCCL reaches them all.
bool hides_gpus(const Ranks& on_host, const std::vector<std::string>& gpus) {
  const char* variable = std::getenv("CUDA_VISIBLE_DEVICES");
  const std::vector<std::string> numbers = on_host.gather(variable == nullptr ? "" : variable);
  const std::vector<std::string> firsts = on_host.gather(gpus.empty() ? "" : gpus.front());
  std::map<std::string, std::string> meanings;
  for (size_t rank = 0; rank < firsts.size(); ++rank) {
    if (!firsts[rank].empty() && meanings.emplace(numbers[rank], firsts[rank]).first->second != firsts[rank])
      return true;
  }
  return false;
}

}  // namespace

GpuBinding bind_near_gpus(const Ranks& ranks, const Ranks& on_host, std::optional<DeviceKind> kind) {
  if (ranks.size() == 1) return {};
  const std::vector<std::string> gpus = wants_gpu(kind) ? visible_gpus() : std::vector<std::string>();
  GpuBinding binding;
  if (!gpus.empty()) binding.near = cpus_near(gpus[on_host.rank() % gpus.size()]);
  const CpuLists masks = gather_cpus(on_host, machine::allowed_cpus());
  const CpuLists near = gather_cpus(on_host, binding.near);
  if (!gpus.empty() && !is_set("TRAINER_KEEP_BINDING")) rebind(masks, near, on_host.rank());

  const std::string host = std::ranges::max(ranks.gather(hides_gpus(on_host, gpus) ? machine::host_name() : ""));
  if (!host.empty()) {
    binding.warning = format_text(
        "the ranks on {} cannot see each other's GPUs, as under `srun --gpus-per-task=1`, so NCCL may fail with "
        "\"invalid device ordinal\" or do without NVLink; {}",
        host, hidden_gpus_remedy);
  }
  return binding;
}

}  // namespace trainer
