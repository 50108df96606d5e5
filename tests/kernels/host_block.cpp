#include "kernels/host_block.h"

#include <atomic>
#include <barrier>
#include <deque>
#include <functional>
#include <thread>
#include <vector>

#include "base/error.h"
#include "kernels/cuda/drivers.h"

namespace trainer::test {
namespace {

struct BlockMemory {
  explicit BlockMemory(int threads) : all(threads), offered(threads), rounds(threads) {
    for (int first = 0; first < threads; first += cuda::warp) warps.emplace_back(cuda::warp);
  }

  std::barrier<> all;
  std::deque<std::barrier<>> warps;
  std::vector<std::array<float, 2>> offered;
  std::vector<int> rounds;
  std::vector<float> shared = std::vector<float>(cuda::shared_floats, NAN);
};

struct HostBlock {
  BlockMemory* memory;
  cuda::Grid grid;
  int64_t block;
  int lane;

  int64_t index() const { return block; }
  int64_t count() const { return grid.blocks; }
  int thread() const { return lane; }
  int threads() const { return grid.threads; }
  void barrier() const { memory->all.arrive_and_wait(); }
  float* shared() const { return memory->shared.data(); }
  static void add(double* total, double value) { std::atomic_ref(*total) += value; }
  float shuffle(float value, int lane_mask) const {
    // Two rounds alternate, so that a lane may offer its next value while its partner still reads this one.
    const int round = memory->rounds[lane] ^= 1;
    memory->offered[lane][round] = value;
    memory->warps[lane / cuda::warp].arrive_and_wait();
    return memory->offered[lane ^ lane_mask][round];
  }
};

/// Threads that serve every launch. New ones would use up the system's ids, and LeakSanitizer mistakes a thread for an
/// earlier one that had the same.
class Lanes {
 public:
  Lanes() = default;
  Lanes(const Lanes&) = delete;
  Lanes& operator=(const Lanes&) = delete;
  ~Lanes() { run(static_cast<int>(lanes_.size()), nullptr); }

  /// With no `work`, the threads end.
  void run(int count, std::function<void(int)> work) {
    work_ = std::move(work);
    while (std::ssize(lanes_) < count) {
      const int index = static_cast<int>(lanes_.size());
      Lane& lane = lanes_.emplace_back();
      lane.thread = std::jthread([this, index, &lane] { serve(index, lane); });
    }
    busy_ = count;
    for (int index = 0; index < count; ++index) {
      ++lanes_[index].turns;
      lanes_[index].turns.notify_one();
    }
    for (int left = busy_; work_ && left > 0; left = busy_) busy_.wait(left);
  }

 private:
  struct Lane {
    std::atomic<int> turns;
    std::jthread thread;
  };

  void serve(int index, Lane& lane) {
    for (int turn = 0;; ++turn) {
      lane.turns.wait(turn);
      if (!work_) return;
      work_(index);
      if (--busy_ == 0) busy_.notify_one();
    }
  }

  std::function<void(int)> work_;
  std::atomic<int> busy_;
  std::deque<Lane> lanes_;
};

Lanes& lanes() {
  static Lanes all;
  return all;
}

template <class Of>
void launch(const typename Of::Kernel& kernel, const cuda::Grid& grid) {
  using Kernel = typename Of::Kernel;
  ensure(grid.threads <= Of::thread_limit && grid.threads % cuda::warp == 0, "a block keeps within its launch bounds");
  BlockMemory memory(grid.threads);
  // Threads that never meet take turns; so do the blocks of any kernel.
  bool cooperates = !Of::is_map && !std::is_same_v<op::CastFp8, Kernel> && !std::is_same_v<op::MultiplyRecords, Kernel>;
  if constexpr (op::TracksAmax<Kernel>) cooperates = kernel.largest != nullptr;
  const auto run = [&](int lane) {
    for (int64_t block = 0; block < grid.blocks; ++block) {
      cuda::drive<Of>(HostBlock{&memory, grid, block, lane}, kernel, grid);
      if (cooperates) memory.all.arrive_and_wait();
    }
  };
  if (cooperates) return lanes().run(grid.threads, run);
  for (int lane = 0; lane < grid.threads; ++lane) run(lane);
}

}  // namespace

void run_on_host_threads(const Op& op, void* /*stream*/) {
  std::visit(
      [](const auto& kernel) {
        cuda::choose_instance(kernel, cuda::Cursors::typed,
                              [&]<class Of>(Of /*instance*/, const cuda::Grid& grid) { launch<Of>(kernel, grid); });
      },
      op);
}

}  // namespace trainer::test
