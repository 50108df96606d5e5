#include "device/arena.h"

#include <algorithm>
#include <span>
#include <string_view>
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

  /// Returns most of what is taken at some time of `during`, and adds the rest to `others`.
  std::span<const Range> taken(Range during, Runs& others) const {
    if (during.overlap(time) == time) return ever.ranges;
    for (const auto* slot : in_part) {
      if (!slot->lifetime.overlap(during).empty()) others.add(bytes_of(*slot));
    }
    return throughout.ranges;
  }
};

/// The lowest offset at which `bytes` meet no range. Each list is in order, and loses the ranges that are passed.
int64_t lowest_gap(std::span<std::span<const Range>> lists, int64_t bytes) {
  int64_t offset = 0;
  for (size_t i = 0, agreeing = 0; agreeing < lists.size(); i = (i + 1) % lists.size(), ++agreeing) {
    std::span<const Range>& list = lists[i];
    if (!list.empty() && list.front().end <= offset)
      list = {std::ranges::upper_bound(list, offset, {}, &Range::end), list.end()};
    for (; !list.empty() && list.front().begin < offset + bytes; list = list.subspan(1)) {
      offset = list.front().end;
      agreeing = 0;
    }
  }
  return offset;
}

bool is_same_call(const std::source_location& a, const std::source_location& b) {
  return a.line() == b.line() && std::string_view(a.file_name()) == b.file_name();
}

}  // namespace

// Largest first, each into the lowest gap among the slots that it meets.
void pack(ArenaPlan& plan) {
  std::vector<ArenaPlan::Slot*> order;
  for (auto& slot : plan.slots) {
    if (slot.bytes > 0) order.push_back(&slot);
  }
  std::ranges::stable_sort(order, std::greater{}, &ArenaPlan::Slot::bytes);

  std::vector<Period> periods;
  std::vector<std::span<const Range>> taken;
  Runs others;
  plan.bytes = 0;
  for (auto* slot : order) {
    const Range mine{slot->lifetime.begin / Period::ticks, ceil_div(slot->lifetime.end, Period::ticks)};
    while (std::ssize(periods) < mine.end)
      periods.push_back({Range{0, Period::ticks}.shifted(std::ssize(periods) * Period::ticks)});
    const std::span met = std::span(periods).subspan(mine.begin, mine.size());
    taken.clear();
    others.ranges.clear();
    for (const Period& period : met) taken.push_back(period.taken(slot->lifetime, others));
    taken.emplace_back(others.ranges);
    slot->offset = lowest_gap(taken, slot->bytes);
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
  opener_ = other.opener_;
  used_ = other.used_;
  return *this;
}

Tensor Lease::take(DType type, int64_t rows, int64_t cols) {
  const int64_t start = std::exchange(used_, used_ + round_up(rows * cols * size_of(type), 256));
  return Tensor::dense(arena_->grow(*this) + start, type, rows, cols);
}

void Lease::close() noexcept {
  if (arena_ != nullptr) std::exchange(arena_, nullptr)->close(slot_);
}

void Arena::begin_dry_run() {
  replayed_ = nullptr;
  recorded_ = {};
  opened_ = planned_ = 0;
  clock_ = 0;
}

ArenaPlan Arena::end_dry_run() {
  ensure(clock_ == 2 * std::ssize(recorded_.slots), "a program closes every lease that it opens");
  pack(recorded_);
  return std::move(recorded_);
}

void Arena::reserve(int64_t bytes) {
  memory_.reset();
  memory_ = device_.allocate(bytes, Tier::device);
  capacity_ = bytes;
}

void Arena::replay(const ArenaPlan& plan) {
  ensure(plan.bytes <= capacity_, "the arena was reserved for every plan");
  ensure(replayed_ == nullptr || opened_ == planned_, "the last run opened every lease that its dry run did");
  ensure(due_.empty(), "the last run closed its leases");
  replayed_ = &plan;
  planned_ = plan.slots.size();
  opened_ = 0;
}

Lease Arena::open(Use use, std::source_location opener) {
  if (replayed_ == nullptr) {
    recorded_.slots.push_back({.lifetime = {clock_++, 0}, .use = use, .opener = opener});
  } else {
    ensure(opened_ < planned_, "a run opens no more leases than its dry run did", opener);
    const Range lifetime = replayed_->slots[opened_].lifetime;
    ensure(due_.empty() || *due_.begin() >= lifetime.begin, "no lease lives longer than in the dry run", opener);
    due_.insert(lifetime.end);
  }
  Lease lease;
  lease.arena_ = this;
  lease.slot_ = opened_++;
  lease.opener_ = opener;
  return lease;
}

std::byte* Arena::grow(const Lease& lease) {
  if (replayed_ == nullptr) {
    int64_t& bytes = recorded_.slots[lease.slot_].bytes;
    bytes = std::max(bytes, lease.used_);
    // Code that skips a copy onto itself, or joins neighbours, must see different leases as apart.
    constexpr int slot_bits = 38;
    return dry_address((int64_t{1} << 56) + (static_cast<int64_t>(lease.slot_) << slot_bits));
  }
  const ArenaPlan::Slot& slot = replayed_->slots[lease.slot_];
  ensure(!slot.opener || is_same_call(*slot.opener, lease.opener_), "a run opens leases in its dry run's order",
         lease.opener_);
  ensure(lease.used_ <= slot.bytes, "a lease grows no further than in its dry run", lease.opener_);
  return memory_.get() + slot.offset;
}

void Arena::close(size_t index) {
  if (replayed_ == nullptr) {
    recorded_.slots[index].lifetime.end = clock_++;
    return;
  }
  const ArenaPlan::Slot& slot = replayed_->slots[index];
  due_.erase(due_.find(slot.lifetime.end));
  if (device_.poisons_released_memory()) device_.compute().fill(memory_.get() + slot.offset, 0xFF, slot.bytes);
}

}  // namespace trainer
