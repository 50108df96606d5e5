#include "comm/connections.h"

#include <atomic>
#include <future>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace trainer::connections {
namespace {

/// Any thread may have to end the job, with nothing in hand.
struct Shared {
  std::mutex mutex;
  std::vector<std::shared_ptr<Connection>> open;
  std::atomic<bool> aborted = false;
};

Shared& shared() {
  static Shared instance;
  return instance;
}

}  // namespace

void add(std::shared_ptr<Connection> connection) {
  const std::lock_guard lock(shared().mutex);
  shared().open.push_back(std::move(connection));
}

void remove(const std::shared_ptr<Connection>& connection) {
  const std::lock_guard lock(shared().mutex);
  std::erase(shared().open, connection);
}

std::string first_fault() {
  const std::lock_guard lock(shared().mutex);
  for (const auto& connection : shared().open) {
    if (std::string fault = connection->fault(); !fault.empty()) return fault;
  }
  return {};
}

void abort_all() {
  const std::lock_guard lock(shared().mutex);
  shared().aborted = true;
  // Side by side, since each frees GPU memory, which waits for the others' kernels.
  std::vector<std::future<void>> aborts;
  for (const auto& connection : std::exchange(shared().open, {})) {
    std::packaged_task<void()> task([connection] { connection->abort(); });
    aborts.push_back(task.get_future());
    std::thread(std::move(task)).detach();
  }
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
  for (const auto& done : aborts) done.wait_until(deadline);
}

void halt_if_aborted() {
  while (shared().aborted) std::this_thread::sleep_for(std::chrono::seconds(1));
}

}  // namespace trainer::connections
