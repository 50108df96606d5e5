#pragma once

#include <future>

#include "checkpoint/manifest.h"
#include "comm/ranks.h"

namespace trainer {

/// Writes checkpoints while training goes on, one at a time. Each rank's thread streams its part into a hidden folder.
/// Once all parts are synced, the leader's thread adds the manifest, renames the folder into place and prunes.
///
/// Every call is collective, and a failure anywhere is thrown everywhere. The threads never wait for another rank, so
/// a saver can be destroyed at any time, which abandons what it is writing.
class Saver {
 public:
  struct Setup {
    fs::path folder;  ///< of all the run's checkpoints
    int64_t keep;
    std::span<const ParamSpec> parameters;
    int moments;
    std::function<void()> before_commit;        ///< on the leader's thread; it throws to call the checkpoint off
    std::string remedy = "lower optimizer.lr";  ///< for values that are not finite
  };

  Saver(Setup setup, Store& store, Device& device, const Kernels& kernels, Ranks ranks);
  Saver(const Saver&) = delete;
  Saver& operator=(const Saver&) = delete;
  ~Saver();

  /// Saves the store, on which no work is pending. A unit's next update waits until that unit has been read.
  void start(CheckpointInfo info);
  /// Moves on if every rank is ready to. Call it after each step.
  void poll();
  /// Waits until the checkpoint is in place.
  void finish();

  bool is_busy() const { return phase_ != Phase::idle; }

 private:
  enum class Phase { idle, writing, committing };

  struct UnitShare {
    std::vector<Slice> slices;
    std::promise<void> read;  ///< destroying it releases the unit too
  };

  void write_part(std::vector<UnitShare> units);
  void write_slice(CheckedWriter& writer, const Slice& slice, Field field);
  void commit(const std::vector<std::string>& reports) const;
  void advance();

  Setup setup_;
  Store& store_;
  Ranks ranks_;
  Staging staging_;
  std::vector<float> widened_;  ///< values on their way to a narrower type

  Phase phase_ = Phase::idle;
  CheckpointInfo info_;
  fs::path hidden_;
  std::string report_;  ///< this part's checksums, for the leader
  std::atomic<bool> abandoned_ = false;
  std::future<void> work_;
};

}  // namespace trainer
