#pragma once

#include <memory>
#include <string>

namespace trainer {

/// What another library holds open between ranks: an NCCL communicator. Any thread may call it.
class Connection {
 public:
  virtual ~Connection() = default;

  /// What has gone wrong in the background, or nothing. It does not block.
  virtual std::string fault() = 0;
  /// Makes its queued work give up, with undefined results. It may block.
  virtual void abort() = 0;
};

/// Those of this process, which the watchdog polls and `Job::abort` aborts.
namespace connections {

void add(std::shared_ptr<Connection> connection);
void remove(const std::shared_ptr<Connection>& connection);

std::string first_fault();

/// Aborts them all, and waits a second at most. The process must end next.
void abort_all();

/// Never returns once `abort_all` has begun. A rank calls it before it talks to others, so that what aborted work left
/// in memory cannot become a checkpoint or a result.
void halt_if_aborted();

}  // namespace connections
}  // namespace trainer
