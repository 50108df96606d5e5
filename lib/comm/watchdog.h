#pragma once

#include "comm/ranks.h"
#include "device/device.h"

namespace trainer {

/// Ends the job, with a message that names ranks and hosts, when for `timeout` seconds
/// - a rank has not answered, because it is dead, frozen or cut off; or
/// - every rank has been waiting, for another rank or for its device, and nothing has moved.
///
/// A fault that NCCL reports ends it within a second.
///
/// A thread of each rank answers for it, so work on the host may take any time. Time in which this process did not run
/// does not count, so a job may be suspended. It talks through MPI whatever carries the tensors. A job of one is not
/// watched.
class Watchdog {
 public:
  /// Collective. The calling thread is taken to be the one that drives the rank.
  Watchdog(const Ranks& ranks, double timeout);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  /// Keeps watch until every rank has come here.
  ~Watchdog();

  /// Also follows the streams of `device`, which runs on threads or a GPU, and outlives the watchdog. Call it once.
  void watch(Device& device);

 private:
  class Thread;
  std::unique_ptr<Thread> thread_;
};

}  // namespace trainer
