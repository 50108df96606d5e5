#pragma once

#include <functional>

#include "base/files.h"

namespace trainer {

/// The temporary name of a file or folder that is being written. Whatever has that name is removed when the draft is
/// destroyed, or when a signal ends the process.
class Draft {
 public:
  /// Takes a name beside `target`, and makes nothing.
  explicit Draft(const fs::path& target);
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft();

  const fs::path& path() const { return path_; }

  /// A signal does not end the process during `work`, which must not make or destroy a draft.
  static void without_interruption(const std::function<void()>& work);

  /// For a process that is about to end: removes every draft. Threads that then make or destroy one wait for ever.
  static void abandon_all();

 private:
  fs::path path_;
};

}  // namespace trainer
