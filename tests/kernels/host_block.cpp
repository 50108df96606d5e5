#include "kernels/host_block.h"

#include <atomic>
#include <barrier>
#include <deque>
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

template <class Of>
void launch(const typename Of::Kernel& kernel, const cuda::Grid& grid) {
  using Kernel = typename Of::Kernel;
  ensure(grid.threads <= Of::thread_limit && grid.threads % cuda::warp == 0, "a block keeps within its launch bounds");
  BlockMemory memory(grid.threads);
  // Threads that never meet take turns; so do the blocks of any kernel.
  bool cooperates = !Of::is_map && !std::is_same_v<op::CastFp8, Kernel> && !std::is_same_v<op::MultiplyRecords, Kernel>;
  if constexpr (op::Measures<Kernel>) cooperates = kernel.largest != nullptr;
  std::vector<std::jthread> threads;
  for (int lane = 0; lane < grid.threads; ++lane) {
    const auto run = [&, lane] {
      for (int64_t block = 0; block < grid.blocks; ++block) {
        cuda::drive<Of>(HostBlock{&memory, grid, block, lane}, kernel, grid);
        if (cooperates) memory.all.arrive_and_wait();
      }
    };
    if (cooperates) {
      threads.emplace_back(run);
    } else {
      run();
    }
  }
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
