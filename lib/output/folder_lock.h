#pragma once

#include <atomic>
#include <chrono>
#include <thread>

#include "base/files.h"

namespace trainer {

/// Keeps other processes, on any host, from using a folder.
///
/// flock is not enough: Lustre may confine it to one host or lack it, and NFS may hold it for a host that has died. So
/// the holder also rewrites the lock file at every beat, and a holder on another host that misses 15 beats has died.
class FolderLock {
 public:
  /// A live holder is an InputError that names it.
  explicit FolderLock(const fs::path& folder, std::chrono::milliseconds beat = std::chrono::seconds(1));
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock();

  /// Throws if another process took this one for dead. Any thread may call it.
  void check() const;

 private:
  void wait_for_holder() const;
  void write_beat(int64_t count) const;
  void keep_beating(const std::stop_token& stop);

  File file_;
  std::chrono::milliseconds beat_;
  std::string holder_;  ///< "process PID on HOST", the file's first line
  std::atomic<bool> lost_ = false;
  std::jthread heart_;
};

}  // namespace trainer
