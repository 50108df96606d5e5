#pragma once

#include <mpi.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <thread>

#include "comm/ranks.h"

/// What lies behind `Ranks`. Only this folder includes it.
namespace trainer {

/// Which threads of this process are waiting for other ranks. All the sets of ranks of a job share one.
class Waits {
 public:
  void begin() {
    const std::lock_guard lock(mutex_);
    threads_.push_back(std::this_thread::get_id());
  }
  void end() {
    const std::lock_guard lock(mutex_);
    threads_.erase(std::ranges::find(threads_, std::this_thread::get_id()));
    ++ended_;
  }

  std::vector<std::thread::id> threads() {
    const std::lock_guard lock(mutex_);
    return threads_;
  }
  int64_t ended() const { return ended_; }

 private:
  std::mutex mutex_;
  std::vector<std::thread::id> threads_;
  std::atomic<int64_t> ended_ = 0;
};

struct Ranks::Communicator {
  explicit Communicator(std::shared_ptr<Waits> of_job) : waits(std::move(of_job)) {}
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  MPI_Comm handle = MPI_COMM_WORLD;
  std::shared_ptr<Waits> waits;
};

}  // namespace trainer
