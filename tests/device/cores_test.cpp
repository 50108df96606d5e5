#include "device/cores.h"

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <random>
#include <set>

#include "base/sizes.h"

using namespace trainer;

namespace {

/// Two sockets, with the second thread of each core numbered after all the first ones.
std::vector<Core> two_sockets(int cores) {
  std::vector<Core> all(cores);
  for (int core = 0; core < cores; ++core) all[core] = {2 * core / cores, {core, cores + core}};
  return all;
}

std::string share(const std::vector<Core>& cores, const std::vector<std::string>& near, int rank) {
  std::vector<std::vector<int>> lists(near.size());
  std::ranges::transform(near, lists.begin(), parse_cpus);
  std::vector<int> cpus = share_near_gpu(cores, lists, rank);
  std::ranges::sort(cpus);
  return format_cpus(cpus);
}

}  // namespace

TEST_CASE("shares of the cores are whole, disjoint and even, and use up the budget") {
  CHECK(share_of(two_sockets(4), 4, 1, 2) == std::vector{2, 6, 3, 7});
  CHECK(share_of(two_sockets(4), 4, 0, 5).empty());
  for (int cores = 1; cores <= 12; ++cores) {
    for (int budget = 1; budget <= cores; ++budget) {
      for (int ranks = 1; ranks <= budget; ++ranks) {
        std::set<int> taken;
        for (int rank = 0; rank < ranks; ++rank) {
          const std::vector<int> share = share_of(two_sockets(cores), budget, rank, ranks);
          REQUIRE(std::ssize(share) >= 2 * (budget / ranks));
          REQUIRE(std::ssize(share) <= 2 * ceil_div(budget, ranks));
          for (const int cpu : share) REQUIRE(taken.insert(cpu).second);
        }
        REQUIRE(std::ssize(taken) == 2 * budget);
      }
    }
  }
}

TEST_CASE("the ranks of a DGX A100 divide the NUMA nodes 3, 1, 7 and 5, which its GPUs are attached to in pairs") {
  const std::vector<std::string> near{"48-63,176-191",   "48-63,176-191",   "16-31,144-159", "16-31,144-159",
                                      "112-127,240-255", "112-127,240-255", "80-95,208-223", "80-95,208-223"};
  const std::vector<std::string> expected{"48-55,176-183",   "56-63,184-191",   "16-23,144-151", "24-31,152-159",
                                          "112-119,240-247", "120-127,248-255", "80-87,208-215", "88-95,216-223"};
  for (int rank = 0; rank < 8; ++rank) CHECK(share(two_sockets(128), near, rank) == expected[rank]);
}

TEST_CASE("ranks get cores also where too few are near their GPU, or none, or the kernel does not say") {
  CHECK(share(two_sockets(4), {"0,4", "0,4"}, 1) == "0,4");
  CHECK(share(two_sockets(4), {"0-1,4-5", "64-127"}, 1) == "0-7");
  CHECK(share(two_sockets(4), {"", ""}, 1) == "2-3,6-7");
}

TEST_CASE("lists of CPUs are read as they are written") {
  CHECK(parse_cpus("0-2,8,10-11\n") == std::vector{0, 1, 2, 8, 10, 11});
  std::mt19937 random(0);
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<int> cpus;
    for (int cpu = 0; cpu < trial; ++cpu) {
      if (random() % 3 != 0) cpus.push_back(cpu);
    }
    REQUIRE(parse_cpus(format_cpus(cpus)) == cpus);
  }
}
