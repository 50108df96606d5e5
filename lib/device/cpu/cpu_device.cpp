#include <omp.h>
#include <pmmintrin.h>
#include <sys/mman.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <mutex>
#include <thread>

#include "base/error.h"
#include "base/machine.h"
#include "device/device.h"

namespace trainer {
namespace {

/// Work in order, and who has to run it.
class Queue {
 public:
  enum class Runner { worker, whoever_waits, whoever_submits };

  explicit Queue(Runner runner) : runner_(runner) {}

  void push(std::function<void()> work) {
    std::unique_lock lock(mutex_);
    waiting_.push_back(std::move(work));
    ++pushed_;
    if (runner_ == Runner::whoever_submits) run_next(lock);
    has_work_.notify_one();
  }

  int64_t pushed() {
    const std::lock_guard lock(mutex_);
    return pushed_;
  }

  void finish(int64_t count) {
    std::unique_lock lock(mutex_);
    while (finished_ < count) {
      if (runner_ == Runner::worker) {
        wanted_ = std::min(wanted_, count);
        has_finished_.wait(lock);
      } else {
        run_next(lock);
      }
    }
    if (failure_) std::rethrow_exception(failure_);
  }

  void serve(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (has_work_.wait(lock, stop, [&] { return !waiting_.empty(); })) run_next(lock);
  }

 private:
  /// After a failure the remaining work is skipped, and everyone who waits gets the failure.
  void run_next(std::unique_lock<std::mutex>& lock) {
    const auto work = std::move(waiting_.front());
    waiting_.pop_front();
    std::exception_ptr failure = failure_;
    lock.unlock();
    try {
      if (!failure) work();
    } catch (...) {
      failure = std::current_exception();
    }
    lock.lock();
    failure_ = failure;
    if (++finished_ >= wanted_) {
      wanted_ = INT64_MAX;
      has_finished_.notify_all();
    }
  }

  Runner runner_;
  std::mutex mutex_;
  std::condition_variable_any has_work_;
  std::condition_variable has_finished_;
  std::deque<std::function<void()>> waiting_;
  int64_t pushed_ = 0;
  int64_t finished_ = 0;
  int64_t wanted_ = INT64_MAX;  ///< the least count that anyone waits for; waking them earlier would cost a core
  std::exception_ptr failure_;
};

struct Ticket : Event::Marker {
  Ticket(std::shared_ptr<Queue> of, int64_t number) : queue(std::move(of)), count(number) {}
  void synchronize() override { queue->finish(count); }
  double seconds_since(const Marker& earlier) const override {
    return std::chrono::duration<double>(*passed - *static_cast<const Ticket&>(earlier).passed).count();
  }

  std::shared_ptr<Queue> queue;
  int64_t count;
  std::shared_ptr<std::chrono::steady_clock::time_point> passed;  ///< of a stamp
};

/// Denormal numbers, which softmax produces in bulk, are a hundred times slower on some CPUs.
void prepare_team(int threads) {
  omp_set_num_threads(threads);
#pragma omp parallel
  _mm_setcsr(_mm_getcsr() | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
}

constexpr int64_t huge_page = int64_t{2} << 20;

/// Calls `visit(first, bytes)` for each huge page's worth, on all threads.
template <class Visit>
void visit_pages(std::byte* memory, int64_t bytes, Visit visit) {
#pragma omp parallel for schedule(dynamic) if (bytes > huge_page)
  for (int64_t done = 0; done < bytes; done += huge_page) visit(memory + done, std::min(huge_page, bytes - done));
}

class CpuStream : public Stream {
 public:
  CpuStream(Queue::Runner runner, int threads) : queue_(std::make_shared<Queue>(runner)) {
    if (runner != Queue::Runner::worker) {
      omp_set_num_threads(threads);
      return;
    }
    worker_ = std::jthread([queue = queue_, threads](const std::stop_token& stop) {
      prepare_team(threads);
      queue->serve(stop);
    });
  }

  void submit(std::function<void()> work) override { queue_->push(std::move(work)); }
  void call(std::function<void()> work) override { submit(std::move(work)); }
  void copy(void* to, const void* from, int64_t bytes) override {
    if (bytes > 0) submit([=] { std::memcpy(to, from, bytes); });
  }
  void fill(void* to, uint8_t byte, int64_t bytes) override {
    if (bytes > 0)
      submit([=] {
        visit_pages(static_cast<std::byte*>(to), bytes, [=](void* first, size_t n) { std::memset(first, byte, n); });
      });
  }
  Event record() override { return Event(std::make_shared<Ticket>(queue_, queue_->pushed())); }
  Event stamp() override {
    const auto passed = std::make_shared<std::chrono::steady_clock::time_point>();
    submit([passed] { *passed = std::chrono::steady_clock::now(); });
    const auto ticket = std::make_shared<Ticket>(queue_, queue_->pushed());
    ticket->passed = passed;
    return Event(ticket);
  }
  void wait(const Event& event) override {
    if (event.marker() != nullptr) submit([event] { event.synchronize(); });
  }

 private:
  std::shared_ptr<Queue> queue_;
  std::jthread worker_;
};

class CpuDevice : public Device {
 public:
  CpuDevice(int threads, Pacing pacing) : threads_(threads), pacing_(pacing) {
    using enum Queue::Runner;
    const auto main = pacing == Pacing::threads ? worker : whoever_waits;
    const auto side = pacing == Pacing::hold_compute ? whoever_submits : main;
    for (size_t i = 1; i < streams_.size(); ++i) streams_[i] = std::make_unique<CpuStream>(side, 1);
    streams_[0] = std::make_unique<CpuStream>(main, threads);
  }

  DeviceKind kind() const override { return DeviceKind::cpu; }
  std::string name() const override { return format_text("CPU, {} thread{}", threads_, threads_ == 1 ? "" : "s"); }
  int threads() const override { return threads_; }
  bool poisons_released_memory() const override { return pacing_ != Pacing::threads; }
  int64_t allocations() const override { return allocations_; }
  int64_t available_memory() const override { return machine::available_memory(); }
  int64_t peak_memory() const override { return machine::peak_resident_memory(); }

  Buffer allocate(int64_t bytes, Tier tier) override {
    Buffer memory = map_pages(bytes);
    ++allocations_;
    if (poisons_released_memory()) std::memset(memory.get(), 0xFF, bytes);
    // Left to the kernels, threads would meet at the same fresh page, and each would wait for the system to clear it.
    if (tier == Tier::device && bytes > 8 * huge_page) {
      constexpr int populate = 23;  // MADV_POPULATE_WRITE, which a kernel before 5.14 ignores with an error
      streams_[0]->submit([first = memory.get(), bytes] {
        visit_pages(first, bytes, [](void* page, size_t length) { madvise(page, length, populate); });
      });
    }
    return memory;
  }

 private:
  int threads_;
  Pacing pacing_;
  std::atomic<int64_t> allocations_ = 0;
};

}  // namespace

Buffer map_pages(int64_t bytes) {
  // The system aligns a mapping to its huge pages only if it is a whole number of them.
  const size_t length = bytes > huge_page / 2 ? round_up(bytes, huge_page) : std::max<int64_t>(bytes, 1);
  void* memory = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw Error("cannot allocate {} of host memory", format_bytes(bytes));
  madvise(memory, length, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(memory), [length](std::byte* data) { munmap(data, length); }};
}

std::unique_ptr<Device> open_cpu(int threads, Pacing pacing) { return std::make_unique<CpuDevice>(threads, pacing); }

}  // namespace trainer
