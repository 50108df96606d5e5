#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>

#include "config/sections.h"
#include "device/stream.h"

namespace trainer {

enum class Tier { device, pinned_host };

/// Memory with one owner.
using Buffer = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

/// How the CPU runs its streams. The last two are for tests: they use no threads, hold work back until an event forces
/// it, and fill released memory with NaN, which exposes a missing wait or a buffer that is reused too early.
enum class Pacing { threads, hold_all, hold_compute };

/// Where one rank computes.
class Device {
 public:
  virtual ~Device() = default;

  virtual DeviceKind kind() const = 0;
  virtual std::string name() const = 0;
  virtual bool has_bf16() const { return true; }
  /// The CPU threads that compute.
  virtual int threads() const { return 1; }
  virtual bool is_dry() const { return false; }
  virtual bool poisons_released_memory() const { return false; }

  /// Aligned to 256 bytes, and not initialised.
  virtual Buffer allocate(int64_t bytes, Tier tier) = 0;
  virtual int64_t available_memory() const = 0;
  /// The most that this process has held of the device's memory; on the CPU, its largest resident set.
  virtual int64_t peak_memory() const = 0;

  /// Layers and the optimizer run on `compute`; gathers, reductions and pipeline sends on `transfer`, which has
  /// priority; a checkpoint's copies on `save`; and offloaded tensors travel on `inbound` and `outbound`.
  Stream& compute() { return *streams_[0]; }
  Stream& transfer() { return *streams_[1]; }
  Stream& save() { return *streams_[2]; }
  Stream& inbound() { return *streams_[3]; }
  Stream& outbound() { return *streams_[4]; }
  /// For the collectives of tensor parallelism. It has priority too.
  Stream& exchange() { return *streams_[5]; }

  /// Waits for all streams and ignores their errors. Call it before freeing memory that queued work may name.
  void drain() noexcept;

 protected:
  std::array<std::unique_ptr<Stream>, 6> streams_;
};

std::unique_ptr<Device> open_cpu(int threads, Pacing pacing = Pacing::threads);

/// The device of a rank: the GPU that belongs to `local_rank`, or its share of the cores. `ranks_sharing_cores` counts
/// the ranks that may run on this rank's cores. With no `kind`, a GPU that is present but unusable is an error.
std::unique_ptr<Device> open_device(std::optional<DeviceKind> kind, int local_rank, int ranks_sharing_cores);

/// An address that is never read or written.
std::byte* dry_address(int64_t offset);

}  // namespace trainer
