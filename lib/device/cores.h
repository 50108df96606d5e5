#pragma once

#include <span>
#include <string>
#include <vector>

/// How the ranks on a host share its cores. Lists of CPUs are in rising order unless they are a share.
namespace trainer {

/// `trainer launch` sets this in the environment of its ranks, which then take their shares themselves.
constexpr const char* share_cores_variable = "TRAINER_SHARE_CORES";

struct Core {
  int socket = 0;
  std::vector<int> cpus;  ///< its hardware threads
};

/// The physical cores behind `cpus`, socket by socket.
std::vector<Core> cores_of(std::span<const int> cpus);

/// The CPUs of one of a host's ranks: a run of whole cores. The ranks' runs do not overlap, differ by at most one core
/// and hold `budget` cores in all. Empty if there are more ranks than that.
std::vector<int> share_of(std::span<const Core> cores, int budget, int rank, int ranks);

/// The CPUs of `rank`, where `near[r]` are the CPUs close to rank r's GPU. Ranks with the same close cores divide them,
/// or all use them if there are too few. A rank with no close core among `cores` counts them all as close.
std::vector<int> share_near_gpu(std::span<const Core> cores, std::span<const std::vector<int>> near, int rank);

/// Binds every thread of this process, and so those that they start. A failure is a warning.
void bind_process(std::span<const int> cpus);

/// The kernel's notation: "0-3,8".
std::string format_cpus(std::span<const int> cpus);
std::vector<int> parse_cpus(const std::string& text);

}  // namespace trainer
