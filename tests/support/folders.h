#pragma once

#include <string_view>

#include "base/files.h"

namespace trainer::test {

/// A new, empty folder that is removed with this object.
class ScratchFolder {
 public:
  ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  const fs::path& path() const { return path_; }
  fs::path operator/(const fs::path& name) const { return path_ / name; }

  /// Writes a file, and the folders above it, and returns its path.
  fs::path write(const fs::path& name, std::string_view content) const;

 private:
  fs::path path_;
};

/// A path under the folder that TRAINER_TEST_DATA names. Skips the calling test if the variable is not set.
fs::path public_data(const fs::path& name);

}  // namespace trainer::test
