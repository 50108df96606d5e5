#pragma once

#include "checkpoint/checkpoint.h"

/// The step-N folders that a run keeps side by side in `folder`.
namespace trainer {

fs::path checkpoint_path(const fs::path& folder, int64_t step);

/// Newest first, damaged or not.
std::vector<fs::path> list_checkpoints(const fs::path& folder);

struct ListedCheckpoint {
  fs::path path;
  CheckpointInfo info;
};

/// Those whose manifest is whole, newest first.
std::vector<ListedCheckpoint> read_history(const fs::path& folder);

/// The one with the lowest validation loss. Null if none was evaluated.
const ListedCheckpoint* best_of(const std::vector<ListedCheckpoint>& history);

/// The newest that verifies in full. It warns of those that it passes over, and changes nothing.
std::optional<Checkpoint> newest_whole_checkpoint(const fs::path& folder);

/// The note of a checkpoint that was saved while the loss was far too high.
constexpr const char* diverged_note = "diverged";

/// Removes all but the newest `keep`, the best, the newest that has not diverged, and those in which the user keeps
/// files. None is ever seen half removed.
void prune_checkpoints(const fs::path& folder, int64_t keep);

}  // namespace trainer
