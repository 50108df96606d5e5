#include "base/draft.h"

#include <mutex>
#include <set>

namespace trainer {
namespace {

struct LiveDrafts {
  std::mutex mutex;
  std::set<fs::path> paths;
};

/// Never destroyed, since a signal may come while the process exits.
LiveDrafts& live() {
  static auto* const instance = new LiveDrafts;
  return *instance;
}

}  // namespace

Draft::Draft(const fs::path& target) : path_(temporary_beside(target)) {
  const std::scoped_lock lock(live().mutex);
  live().paths.insert(path_);
}

Draft::~Draft() {
  const std::scoped_lock lock(live().mutex);
  std::error_code ignored;
  fs::remove_all(path_, ignored);
  live().paths.erase(path_);
}

void Draft::without_interruption(const std::function<void()>& work) {
  const std::scoped_lock lock(live().mutex);
  work();
}

void Draft::abandon_all() {
  live().mutex.lock();
  for (const fs::path& path : live().paths) {
    // Its writer is still running. Under another name, the draft can be neither added to nor published half removed.
    const fs::path doomed = temporary_beside(path.parent_path() / "removed");
    std::error_code ignored;
    fs::rename(path, doomed, ignored);
    fs::remove_all(doomed, ignored);
  }
}

}  // namespace trainer
