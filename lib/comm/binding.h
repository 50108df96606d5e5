#pragma once

#include <optional>

#include "comm/ranks.h"
#include "config/sections.h"

namespace trainer {

struct GpuBinding {
  std::vector<int> near;  ///< the CPUs close to this rank's GPU; empty if they are not known, or it is alone
  std::string warning;    ///< about GPUs that the launcher hides from each other; the same on all ranks
};

/// Moves each rank that will open a GPU to cores of that GPU's NUMA node, where its pinned memory then lies too. The
/// ranks of a host divide anew the cores that the launcher gave them together, unless all are close to their GPUs
/// already, or TRAINER_KEEP_BINDING is set. A job of one stays as it is. Collective; call it before `open_device`.
GpuBinding bind_near_gpus(const Ranks& ranks, const Ranks& on_host, std::optional<DeviceKind> kind);

/// What to do when NCCL cannot open the GPUs of a host's other ranks.
constexpr const char* hidden_gpus_remedy =
    "ask Slurm for --gpus-per-node in place of --gpus-per-task, and give srun --gpu-bind=none";

}  // namespace trainer
