#include "checkpoint/history.h"

#include <algorithm>
#include <charconv>
#include <ranges>

#include "base/folders.h"
#include "base/log.h"

namespace trainer {
namespace {

bool holds_other_files(const fs::path& checkpoint) {
  return std::ranges::any_of(entries_of(checkpoint), [](const fs::path& entry) {
    const std::string name = entry.filename();
    // A hidden file is the file system's, or a file manager's.
    return !name.starts_with('.') && name != Manifest::file_name && name != Manifest::config_name &&
           name != "checkpoint.xxh3" && !(name.starts_with("part-") && name.ends_with(".safetensors"));
  });
}

}  // namespace

fs::path checkpoint_path(const fs::path& folder, int64_t step) { return folder / format_text("step-{}", step); }

std::vector<fs::path> list_checkpoints(const fs::path& folder) {
  if (!fs::is_directory(folder)) return {};
  std::map<int64_t, fs::path, std::greater<>> by_step;
  for (const fs::path& path : fs::directory_iterator(folder)) {
    const std::string name = path.filename();
    int64_t step = 0;
    std::from_chars(name.data() + name.find('-') + 1, name.data() + name.size(), step);
    if (path == checkpoint_path(folder, step)) by_step[step] = path;
  }
  const auto paths = std::views::values(by_step);
  return {paths.begin(), paths.end()};
}

std::vector<ListedCheckpoint> read_history(const fs::path& folder) {
  std::vector<ListedCheckpoint> history;
  for (const fs::path& path : list_checkpoints(folder)) {
    try {
      history.push_back({path, read_manifest(path).info});
    } catch (const DamageError&) {
      continue;  // It is named if a run ever comes to need it.
    }
  }
  return history;
}

const ListedCheckpoint* best_of(const std::vector<ListedCheckpoint>& history) {
  const ListedCheckpoint* best = nullptr;
  for (const ListedCheckpoint& listed : history) {
    const std::optional<double>& loss = listed.info.validation_loss;
    if (loss && (best == nullptr || loss < best->info.validation_loss)) best = &listed;
  }
  return best;
}

std::optional<Checkpoint> newest_whole_checkpoint(const fs::path& folder) {
  for (const fs::path& path : list_checkpoints(folder)) {
    try {
      Checkpoint checkpoint(path);
      checkpoint.verify();
      return checkpoint;
    } catch (const DamageError& error) {
      log::warning("Passing over a damaged checkpoint: {}.", error.what());
    }
  }
  return {};
}

void prune_checkpoints(const fs::path& folder, int64_t keep) {
  const std::vector<ListedCheckpoint> history = read_history(folder);
  const ListedCheckpoint* best = best_of(history);
  const auto sound = std::ranges::find_if(
      history, [](const ListedCheckpoint& one) { return !one.info.notes.contains(diverged_note); });
  for (const ListedCheckpoint& old : history | std::views::drop(keep)) {
    if (&old == best || &old == std::to_address(sound) || holds_other_files(old.path)) continue;
    const fs::path hidden = temporary_beside(old.path);
    fs::rename(old.path, hidden);
    // On NFS, a file that someone is reading cannot go yet. The next run removes what is left.
    std::error_code ignored;
    fs::remove_all(hidden, ignored);
  }
}

}  // namespace trainer
