#pragma once

#include <atomic>
#include <thread>

namespace trainer {

/// Copies a pipe to standard error, and notices there the report of a rank that has given up on another. Nothing else
/// tells the launcher so: mpirun goes on waiting for a host that is out of reach.
class Relay {
 public:
  /// Takes over the reading end.
  explicit Relay(int pipe);
  Relay(const Relay&) = delete;
  Relay& operator=(const Relay&) = delete;
  /// Copies what is left, without waiting for the writers to close their end.
  ~Relay();

  bool saw_loss() const { return saw_loss_; }

 private:
  void copy(const std::stop_token& stop);

  int pipe_;
  std::atomic<bool> saw_loss_ = false;
  std::jthread thread_;
};

}  // namespace trainer
