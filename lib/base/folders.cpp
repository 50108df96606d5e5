#include "base/folders.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "base/draft.h"
#include "base/error.h"

namespace trainer {
namespace {

void move_entries(const fs::path& from, const fs::path& to, const std::vector<std::string>& last) {
  std::vector<fs::path> entries = entries_of(from);
  std::ranges::stable_partition(
      entries, [&](const fs::path& entry) { return std::ranges::find(last, entry.filename().string()) == last.end(); });
  for (const fs::path& entry : entries) {
    const fs::path name = to / entry.filename();
    if (is_taken(name)) throw Error("cannot write {}: something else has taken that name", name.string());
  }
  for (const fs::path& entry : entries) publish(entry, to / entry.filename());
}

}  // namespace

bool is_taken(const fs::path& path) {
  std::error_code missing;
  return fs::exists(fs::symlink_status(path, missing));
}

std::vector<fs::path> entries_of(const fs::path& folder) {
  if (std::error_code missing; !fs::is_directory(folder, missing)) return {};
  std::vector<fs::path> entries(fs::directory_iterator(folder), {});
  std::ranges::sort(entries);
  return entries;
}

fs::path numbered(const std::string& stem, int first) {
  while (is_taken(format_text("{}-{}", stem, first))) ++first;
  return format_text("{}-{}", stem, first);
}

void make_folder_like(const fs::path& folder, const fs::path& like) {
  if (::mkdir(folder.c_str(), 0700) != 0) throw Error("cannot make {}: {}", folder.string(), std::strerror(errno));
  copy_access(like, folder);
}

bool can_move(const fs::path& path, const fs::path& folder) {
  if (::access(folder.c_str(), W_OK) != 0) return false;
  // Two mounts of one disk have the same device number. Linux refuses a rename between mounts before it looks for the
  // file, so one that does not exist tells.
  const fs::path absent = temporary_beside(path);
  return ::rename(absent.c_str(), (folder / absent.filename()).c_str()) != 0 && errno == ENOENT;
}

void write_folder(const fs::path& folder, const std::vector<std::string>& last,
                  const std::function<void(const fs::path&)>& fill) {
  std::error_code error;
  const bool exists = fs::is_directory(folder, error);
  const Draft draft(exists ? folder / "files" : folder);
  fs::create_directories(draft.path(), error);
  if (error) throw Error("cannot write {}: {}", folder.string(), error.message());
  fill(draft.path());
  Draft::without_interruption(
      [&] { exists ? move_entries(draft.path(), folder, last) : publish(draft.path(), folder); });
}

}  // namespace trainer
