#pragma once

#include "checkpoint/manifest.h"
#include "checkpoint/sources.h"

namespace trainer {

/// A checkpoints/step-N folder, to read on any layout. Every byte is verified as it is read, and what is wrong is a
/// DamageError. Copies are cheap.
class Checkpoint {
 public:
  /// Whether the folder is meant as one, damaged or not.
  static bool is_one(const fs::path& folder);

  /// Reads the manifest and the parts' headers.
  explicit Checkpoint(const fs::path& folder);

  const fs::path& folder() const { return folder_; }
  const CheckpointInfo& info() const;

  /// Only trained parameters are saved.
  bool holds(const ParamSpec& spec) const;
  /// For the parameters that it holds, from one thread at a time. It keeps one block of 4 MiB in memory.
  ParamSource source(Field field) const;
  /// The masters, and what it does not hold from `base`.
  ParamSource weights(ParamSource base) const;

  /// Reads part `share` of the data, out of `shares`.
  void verify(int share = 0, int shares = 1) const;

 private:
  struct Index;

  fs::path folder_;
  std::shared_ptr<const Index> index_;
};

}  // namespace trainer
