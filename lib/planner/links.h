#pragma once

#include "comm/group.h"

/// Brief timings of how fast a rank's bytes travel. All rates are bytes a second.
namespace trainer {

/// What the slowest rank sustains. A rate is 0 if there is no such link, or it was not timed.
struct Links {
  /// Of all-gather and reduce-scatter, counting the bytes that a rank receives: NCCL's "bus bandwidth".
  double within_host = 0;
  double between_hosts = 0;  ///< likewise, in a group of all ranks
  double to_host = 0;        ///< each way between a GPU and pinned memory, while all ranks copy both ways
  int64_t group_memory = 0;  ///< of a GPU, that opening and using one group took
};

/// Times every link that the job has, for a fraction of a second each. Collective; all ranks get the same figures.
Links benchmark_links(Device& device, const Ranks& ranks);

/// One group's rate. Tensors grow until a call takes some milliseconds, so a slow link is not timed for long.
/// Collective over `ranks`, each of which times the group that it belongs to.
double collective_rate(Group& group, Device& device, const Ranks& ranks);

/// `Links::to_host`. Collective.
double host_link_rate(Device& device, const Ranks& ranks);

/// The seconds that `queue`'s work keeps `stream` busy: the slowest rank's, in the best of a few runs. Collective.
double best_seconds(Stream& stream, const Ranks& ranks, const std::function<void()>& queue);

/// "210 GiB/s within a host, 11.2 GiB/s between hosts, 31.0 GiB/s to host memory"; empty if nothing was timed.
std::string links_text(const Links& links);

}  // namespace trainer
