#include "output/folder_lock.h"

#include <sys/file.h>
#include <unistd.h>

#include <condition_variable>

#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"

namespace trainer {
namespace {

constexpr int beats_of_the_living = 3;  // A rank may outlive its killed launcher by a moment.
constexpr int beats_of_patience = 15;

/// Opened anew each time, which makes NFS ask the server.
std::string read_lock(const fs::path& path) {
  std::string text(512, '\0');
  text.resize(File(path, File::Mode::read).read_some(0, text.data(), std::ssize(text)));
  return text;
}

std::string holder_in(const std::string& text) { return text.substr(0, text.find('\n')); }

}  // namespace

FolderLock::FolderLock(const fs::path& folder, std::chrono::milliseconds beat)
    : file_(folder / ".lock", File::Mode::write),
      beat_(beat),
      holder_(format_text("process {} on {}", getpid(), machine::host_name())) {
  wait_for_holder();
  write_beat(0);
  heart_ = std::jthread([this](const std::stop_token& stop) { keep_beating(stop); });
}

FolderLock::~FolderLock() {
  heart_ = {};
  // An empty file spares the next job the wait.
  if (!lost_) std::ignore = ftruncate(file_.descriptor(), 0);
}

void FolderLock::wait_for_holder() const {
  const fs::path folder = file_.path().parent_path();
  std::string seen = read_lock(file_.path());
  for (int beats = 0, silence = 0;; ++silence) {
    const bool locked = flock(file_.descriptor(), LOCK_EX | LOCK_NB) == 0;
    const bool refused = !locked && errno == EWOULDBLOCK;
    if (std::string now = read_lock(file_.path()); now != seen) {
      seen = std::move(now);
      ++beats;
      silence = 0;
    }
    const std::string holder = holder_in(seen);
    const bool is_here = holder.ends_with(" on " + machine::host_name());
    if ((holder.empty() && !refused) || (locked && is_here)) return;
    // While the file system says that it holds the lock, a holder is more likely slow than dead.
    const bool waited = silence >= (refused && !is_here ? 4 : 1) * beats_of_patience;
    if (beats >= beats_of_the_living || (waited && refused && is_here)) {
      throw InputError("{} is in use by {}; wait for that job to end, or choose another output", folder.string(),
                       holder);
    }
    if (waited) return;
    if (beats == 0 && silence == 2) log::info("Waiting to see whether {} still uses {}.", holder, folder.string());
    std::this_thread::sleep_for(beat_);
  }
}

void FolderLock::write_beat(int64_t count) const {
  // Of one length, so that it replaces any other and needs no more room on a full disk.
  const std::string text = format_text("{:<255}\n", format_text("{}\n{}", holder_, count));
  file_.write(0, text.data(), std::ssize(text));
  file_.sync();
}

void FolderLock::keep_beating(const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any sleep;
  for (int64_t count = 1; !lost_ && !sleep.wait_for(lock, stop, beat_, [&] { return stop.stop_requested(); });
       ++count) {
    try {
      lost_ = holder_in(read_lock(file_.path())) != holder_;
      if (!lost_) write_beat(count);
    } catch (const Error&) {
      continue;  // A file system that falters is no reason to end a run.
    }
  }
}

void FolderLock::check() const {
  if (lost_) throw Error("another job has taken over {}, so this one ends", file_.path().parent_path().string());
}

}  // namespace trainer
