#include "device/arena.h"

#include <algorithm>
#include <span>
#include <utility>

#include "base/error.h"

namespace trainer {
namespace {

/// Bytes that are taken, as the fewest ranges, in order.
struct Runs {
  std::vector<Range> ranges;

  void add(Range range) {
    const auto first = std::ranges::lower_bound(ranges, range.begin, {}, &Range::end);
    const auto last = std::ranges::upper_bound(ranges, range.end, {}, &Range::begin);
    if (first != last) range = {std::min(range.begin, first->begin), std::max(range.end, std::prev(last)->end)};
    ranges.insert(ranges.erase(first, last), range);
  }
};

/// The slots that live during a stretch of time. Neighbours merge, so thousands of them cost no more than a few.
struct Period {
  static constexpr int64_t ticks = 256;

  Range time;
  Runs ever, throughout;
  std::vector<const ArenaPlan::Slot*> in_part;

  static Range bytes_of(const ArenaPlan::Slot& slot) { return Range{0, slot.bytes}.shifted(slot.offset); }

  void add(const ArenaPlan::Slot& slot) {
    ever.add(bytes_of(slot));
    slot.lifetime.overlap(time) == time ? throughout.add(bytes_of(slot)) : in_part.push_back(&slot);
  }

  void list_taken(Range during, std::vector<Range>& taken) const {
    const bool whole = during.overlap(time) == time;
    std::ranges::copy((whole ? ever : throughout).ranges, std::back_inserter(taken));
    if (whole) return;
    for (const auto* slot : in_part) {
      if (!slot->lifetime.overlap(during).empty()) taken.push_back(bytes_of(*slot));
    }
  }
};

}  // namespace

// Largest first, each into the lowest gap among the slots that it meets.
void pack(ArenaPlan& plan) {
  std::vector<ArenaPlan::Slot*> order;
  for (auto& slot : plan.slots) {
    if (slot.bytes > 0) order.push_back(&slot);
  }
  std::ranges::stable_sort(order, std::greater{}, &ArenaPlan::Slot::bytes);

  std::vector<Period> periods;
  std::vector<Range> taken;
  plan.bytes = 0;
  for (auto* slot : order) {
    const Range mine{slot->lifetime.begin / Period::ticks, ceil_div(slot->lifetime.end, Period::ticks)};
    while (std::ssize(periods) < mine.end)
      periods.push_back({Range{0, Period::ticks}.shifted(std::ssize(periods) * Period::ticks)});
    const std::span met = std::span(periods).subspan(mine.begin, mine.size());
    taken.clear();
    for (const Period& period : met) period.list_taken(slot->lifetime, taken);
    std::ranges::sort(taken, {}, &Range::begin);
    slot->offset = 0;
    for (const Range range : taken) {
      if (slot->offset + slot->bytes <= range.begin) break;
      slot->offset = std::max(slot->offset, range.end);
    }
    for (Period& period : met) period.add(*slot);
    plan.bytes = std::max(plan.bytes, slot->offset + slot->bytes);
  }
}

int64_t ArenaPlan::bytes_at_peak(Use use) const {
  using Usage = std::pair<int64_t, int64_t>;  // all, and that use
  std::vector<Usage> changes(2 * slots.size());
  for (const Slot& slot : slots) {
    const int64_t own = slot.use == use ? slot.bytes : 0;
    changes[slot.lifetime.begin] = {slot.bytes, own};
    changes[slot.lifetime.end] = {-slot.bytes, -own};
  }
  Usage now;
  Usage peak;
  for (const auto& [all, own] : changes) {
    now = {now.first + all, now.second + own};
    peak = std::max(peak, now);
  }
  return peak.second;
}

Lease& Lease::operator=(Lease&& other) noexcept {
  close();
  arena_ = std::exchange(other.arena_, nullptr);
  slot_ = other.slot_;
  used_ = other.used_;
  return *this;
}

Tensor Lease::take(DType type, int64_t rows, int64_t cols) {
  const int64_t start = std::exchange(used_, used_ + round_up(rows * cols * size_of(type), 256));
  return Tensor::dense(arena_->grow(slot_, used_) + start, type, rows, cols);
}

void Lease::close() noexcept {
  if (arena_ != nullptr) std::exchange(arena_, nullptr)->close(slot_);
}

void Arena::begin_rehearsal() {
  replayed_ = nullptr;
  rehearsed_ = {};
  opened_ = 0;
  clock_ = 0;
}

ArenaPlan Arena::end_rehearsal() {
  ensure(clock_ == 2 * std::ssize(rehearsed_.slots), "a program closes every lease that it opens");
  pack(rehearsed_);
  return std::move(rehearsed_);
}

void Arena::reserve(int64_t bytes) {
  memory_.reset();
  memory_ = device_.allocate(bytes, Tier::device);
  capacity_ = bytes;
}

void Arena::replay(const ArenaPlan& plan) {
  ensure(plan.bytes <= capacity_, "the arena was reserved for every plan");
  replayed_ = &plan;
  opened_ = 0;
}

Lease Arena::open(Use use) {
  if (replayed_ == nullptr) {
    rehearsed_.slots.push_back({.lifetime = {clock_++, 0}, .use = use});
  } else {
    ensure(opened_ < replayed_->slots.size(), "a run opens the leases that its rehearsal did");
  }
  Lease lease;
  lease.arena_ = this;
  lease.slot_ = opened_++;
  return lease;
}

std::byte* Arena::grow(size_t slot, int64_t bytes) {
  if (replayed_ == nullptr) {
    rehearsed_.slots[slot].bytes = std::max(rehearsed_.slots[slot].bytes, bytes);
    return dry_address(0);
  }
  ensure(bytes <= replayed_->slots[slot].bytes, "a lease grows no further than in its rehearsal");
  return memory_.get() + replayed_->slots[slot].offset;
}

void Arena::close(size_t slot) {
  if (replayed_ == nullptr) {
    rehearsed_.slots[slot].lifetime.end = clock_++;
  } else if (device_.poisons_released_memory()) {
    device_.compute().fill(memory_.get() + replayed_->slots[slot].offset, 0xFF, replayed_->slots[slot].bytes);
  }
}

}  // namespace trainer
