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

enum class Lane { compute, transfer, save, inbound, outbound, exchange };
constexpr std::array lane_names{"compute", "transfer", "save", "inbound", "outbound", "exchange"};

/// The most of a GPU's memory that its captured work may take.
constexpr int64_t capture_bytes = int64_t{128} << 20;

/// Where one rank computes.
class Device {
 public:
  virtual ~Device() = default;

  virtual DeviceKind kind() const = 0;
  virtual std::string name() const = 0;
  virtual bool has_bf16() const { return true; }
  virtual bool has_fp8() const { return true; }
  /// The CPU threads that compute.
  virtual int threads() const { return 1; }
  virtual bool is_dry() const { return false; }
  virtual bool poisons_released_memory() const { return false; }

  /// Aligned to 256 bytes, and not initialised.
  virtual Buffer allocate(int64_t bytes, Tier tier) = 0;
  /// Sets memory aside for what libraries allocate within work of the compute stream.
  virtual void reserve_temporaries(int64_t /*bytes*/) {}
  /// How often we, or those libraries, have asked the system for memory.
  virtual int64_t allocations() const { return 0; }
  virtual int64_t available_memory() const = 0;
  /// The most that this process has held of the device's memory; on the CPU, its largest resident set.
  virtual int64_t peak_memory() const = 0;

  /// Layers and the optimizer run on `compute`; gathers, reductions and pipeline sends on `transfer`, which has
  /// priority; a checkpoint's copies on `save`; and offloaded tensors travel on `inbound` and `outbound`.
  Stream& compute() { return stream(Lane::compute); }
  Stream& transfer() { return stream(Lane::transfer); }
  Stream& save() { return stream(Lane::save); }
  Stream& inbound() { return stream(Lane::inbound); }
  Stream& outbound() { return stream(Lane::outbound); }
  /// For the collectives of tensor parallelism. It has priority too.
  Stream& exchange() { return stream(Lane::exchange); }
  Stream& stream(Lane lane);

  /// Makes `front`, which passes work on to the lane's present stream, the lane's stream. Do that before anything
  /// keeps a reference to it.
  void interpose(Lane lane, std::unique_ptr<Stream> front);

  /// Waits for all streams and ignores their errors. Call it before freeing memory that queued work may name.
  /// Any thread may.
  void drain() noexcept;

 protected:
  std::array<std::unique_ptr<Stream>, lane_names.size()> streams_;

 private:
  std::array<std::vector<std::unique_ptr<Stream>>, lane_names.size()> fronts_;
};

/// Host memory, in huge pages where the system grants them. It is resident only once it is written.
Buffer map_pages(int64_t bytes);

std::unique_ptr<Device> open_cpu(int threads, Pacing pacing = Pacing::threads);

/// The device of a rank: the GPU that belongs to `local_rank`, or its share of the cores. `ranks_sharing_cores` counts
/// the ranks that may run on this rank's cores. With no `kind`, a GPU that is present but unusable is an error.
std::unique_ptr<Device> open_device(std::optional<DeviceKind> kind, int local_rank, int ranks_sharing_cores);

/// An address that is never read or written.
std::byte* dry_address(int64_t offset);

}  // namespace trainer
