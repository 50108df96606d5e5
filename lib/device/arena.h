#pragma once

#include <set>
#include <source_location>
#include <span>
#include <vector>

#include "device/device.h"

namespace trainer {

enum class Use { activations, gradients, buffers };

/// Where each lease of one program lies in the arena, in the order in which the program opens them.
struct ArenaPlan {
  struct Slot {
    int64_t bytes = 0;
    Range lifetime;  ///< in openings and closings of leases
    int64_t offset = 0;
    Use use = Use::activations;
    std::optional<std::source_location> opener;  ///< the call that opened it in the dry run
  };
  std::vector<Slot> slots;
  int64_t bytes = 0;

  /// What `use` takes at the moment when the arena is fullest.
  int64_t bytes_at_peak(Use use) const;
};

/// Gives every slot an offset, so that slots which are alive together don't overlap, and sets the total.
void pack(ArenaPlan& plan);

class Arena;

/// A stack of tensors in the arena. It lives on the compute stream's timeline: another stream follows the compute
/// stream before it first touches a lease, and the compute stream waits for that stream before the lease closes.
class Lease {
 public:
  Lease() = default;
  Lease(Lease&& other) noexcept { *this = std::move(other); }
  Lease& operator=(Lease&& other) noexcept;
  ~Lease() { close(); }

  explicit operator bool() const { return arena_ != nullptr; }
  Tensor take(DType type, int64_t rows, int64_t cols);

  /// Makes `take` hand out the memory after `mark` again. The same calls then give the same tensors.
  void rewind(int64_t mark = 0) { used_ = mark; }
  int64_t mark() const { return used_; }

  void close() noexcept;

 private:
  friend class Arena;
  Arena* arena_ = nullptr;
  size_t slot_ = 0;
  std::source_location opener_;
  int64_t used_ = 0;
};

/// All the memory that comes and goes during a program. The program is first run on a dry device with the
/// largest batch, which records how long each lease lives and how far it grows. Real runs then replay that plan.
/// They must open the same leases in the same order, and close none later; the arena throws if one does not. A lease
/// that takes no memory may stand in for any.
class Arena {
 public:
  explicit Arena(Device& device) : device_(device) {}

  void begin_dry_run();
  ArenaPlan end_dry_run();

  /// Allocates the memory, once, for the largest plan.
  void reserve(int64_t bytes);
  std::span<std::byte> memory() const { return {memory_.get(), static_cast<size_t>(capacity_)}; }
  /// Starts a run. `plan` outlives its leases.
  void replay(const ArenaPlan& plan);

  Lease open(Use use = Use::activations, std::source_location opener = std::source_location::current());

 private:
  friend class Lease;
  std::byte* grow(const Lease& lease);
  void close(size_t index);

  Device& device_;
  Buffer memory_;
  int64_t capacity_ = 0;
  ArenaPlan recorded_;
  const ArenaPlan* replayed_ = nullptr;
  size_t opened_ = 0;
  size_t planned_ = 0;  ///< leases of the latest run
  int64_t clock_ = 0;
  std::multiset<int64_t> due_;  ///< in a run: when each open lease closed in the dry run
};

}  // namespace trainer
