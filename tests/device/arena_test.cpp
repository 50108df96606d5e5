#include "device/arena.h"

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cstring>
#include <numeric>

#include "base/error.h"
#include "base/random.h"
#include "device/offload_buffer.h"
#include "support/folders.h"

namespace trainer {
using Catch::Matchers::ContainsSubstring;

namespace {

/// The bytes that the slots take, largest first, each in the lowest gap.
int64_t packed_naively(ArenaPlan plan) {
  std::ranges::stable_sort(plan.slots, std::greater{}, &ArenaPlan::Slot::bytes);
  int64_t total = 0;
  for (auto slot = plan.slots.begin(); slot != plan.slots.end(); ++slot) {
    std::vector<Range> taken;
    for (auto other = plan.slots.begin(); other != slot; ++other) {
      if (!other->lifetime.overlap(slot->lifetime).empty())
        taken.push_back(Range{0, other->bytes}.shifted(other->offset));
    }
    std::ranges::sort(taken, {}, &Range::begin);
    slot->offset = 0;
    for (const Range range : taken) {
      if (range.begin < slot->offset + slot->bytes) slot->offset = std::max(slot->offset, range.end);
    }
    total = std::max(total, slot->offset + slot->bytes);
  }
  return total;
}

}  // namespace

TEST_CASE("slots that are alive together never overlap") {
  const Random random(1, Purpose::shuffle);
  ArenaPlan plan;
  for (int64_t i = 0; i < 1500; ++i) {
    const auto life = static_cast<int64_t>(1 + random.bits(i) % (i % 10 == 0 ? 900 : 20));
    plan.slots.push_back({.bytes = static_cast<int64_t>(random.fork(1).bits(i) % 5000), .lifetime = {i, i + life}});
  }
  pack(plan);
  const auto memory = [](const ArenaPlan::Slot& slot) { return Range{0, slot.bytes}.shifted(slot.offset); };
  int clashes = 0;
  for (const auto& a : plan.slots) {
    for (const auto& b : plan.slots) {
      clashes += &a != &b && !a.lifetime.overlap(b.lifetime).empty() && !memory(a).overlap(memory(b)).empty() ? 1 : 0;
    }
    clashes += memory(a).end > plan.bytes ? 1 : 0;
  }
  CHECK(clashes == 0);
  CHECK(plan.bytes < 100 * 5000);
  CHECK(plan.bytes == packed_naively(plan));
}

TEST_CASE("a run that strays from its dry run is stopped before two leases share memory") {
  enum class Stray { not_at_all, skips_one, adds_one, closes_late, stops_early };
  const auto program = [](Arena& arena, Stray stray) {
    Lease first;
    if (stray != Stray::skips_one) first = arena.open();
    if (first) first.take(DType::fp32, 1, 64);
    if (stray != Stray::closes_late) first.close();
    if (stray == Stray::adds_one) arena.open().take(DType::fp32, 1, 64);
    if (stray != Stray::stops_early) arena.open().take(DType::fp32, 1, 64);
  };
  const auto device = open_cpu(1);
  const auto run_twice = [&](Stray stray) {
    Arena arena(*device);
    arena.begin_dry_run();
    program(arena, Stray::not_at_all);
    const ArenaPlan plan = arena.end_dry_run();
    arena.reserve(plan.bytes);
    for (int run = 0; run < 2; ++run) {
      arena.replay(plan);
      program(arena, stray);
    }
    return plan.bytes;
  };
  CHECK(run_twice(Stray::not_at_all) == 256);  // Both leases have the same memory.
  CHECK_THROWS_WITH(run_twice(Stray::skips_one), ContainsSubstring("in its dry run's order"));
  CHECK_THROWS_WITH(run_twice(Stray::adds_one), ContainsSubstring("in its dry run's order"));
  CHECK_THROWS_WITH(run_twice(Stray::closes_late), ContainsSubstring("lives longer"));
  CHECK_THROWS_WITH(run_twice(Stray::stops_early), ContainsSubstring("opened every lease"));
}

TEST_CASE("held work runs only when an event forces it, and failures reach whoever waits") {
  const auto held = open_cpu(1, Pacing::hold_all);
  int runs = 0;
  held->transfer().submit([&] { ++runs; });
  held->compute().synchronize();
  CHECK(runs == 0);
  held->compute().follow(held->transfer());
  held->compute().synchronize();
  CHECK(runs == 1);

  const auto threaded = open_cpu(1);
  threaded->inbound().submit([] { throw Error("the disk is gone"); });
  threaded->compute().follow(threaded->inbound());
  CHECK_THROWS_WITH(threaded->compute().synchronize(), "the disk is gone");
}

TEST_CASE("a shelf on disk keeps any run of bytes, and leaves no file") {
  const test::ScratchFolder folder;
  const auto device = open_cpu(1);
  constexpr int64_t size = 2 * OffloadBuffer::window_bytes + 77;
  OffloadBuffer offload_buffer(*device, size, (folder / "new").string());
  const auto row = [](void* data, int64_t count) { return Tensor::dense(data, DType::uint8, 1, count); };
  std::vector<uint8_t> expected(size);
  std::vector<uint8_t> values(size);
  std::iota(values.begin(), values.end(), 1);
  for (const Range range : {Range{5, OffloadBuffer::window_bytes + 9}, Range{4090, 4100}, Range{size - 1, size}}) {
    offload_buffer.put(device->outbound(), row(offload_buffer.base(), size).col_range(range),
                       row(values.data(), range.size()));
    std::memcpy(&expected[range.begin], values.data(), range.size());
  }
  std::vector<uint8_t> found(size - 3);
  device->inbound().follow(device->outbound());
  offload_buffer.get(device->inbound(), row(found.data(), size - 3),
                     row(offload_buffer.base(), size).col_range({3, size}));
  device->inbound().synchronize();
  CHECK(std::memcmp(found.data(), &expected[3], found.size()) == 0);
  CHECK(fs::is_empty(folder / "new"));
  CHECK_THROWS_WITH(OffloadBuffer(*device, int64_t{1} << 54, folder.path().string()), ContainsSubstring("cannot hold"));
}

}  // namespace trainer
