#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "base/files.h"
#include "base/sizes.h"

namespace trainer {

/// A stretch of a corpus. A document may begin in one run and end in a later one.
struct TokenRun {
  std::vector<int32_t> tokens;
  std::vector<uint8_t>
      ignored;                ///< 1 for a token that is never a target; may be shorter than `tokens`, the rest being 0
  std::vector<int64_t> ends;  ///< the offsets in `tokens` at which documents end
  int64_t skipped = 0;        ///< rows with nothing to learn
};

using TokenSink = std::function<void(const TokenRun&)>;

/// A tokenized corpus in a folder. It is read with pread, so it takes no memory and threads may share it.
class TokenStore {
 public:
  struct Summary {
    int64_t token_size = 0;  ///< in bytes
    int64_t tokens = 0;
    int64_t documents = 0;
    int64_t ignored = 0;
    int64_t flags = 0;  ///< the length of the file of `ignored` flags
    int64_t skipped = 0;
    std::array<char, 32> fingerprint{};
  };

  /// Stores what `produce` hands to its sink in the existing, empty `folder`. Ids are below `vocabulary`.
  static void write(const fs::path& folder, int64_t vocabulary, const std::function<void(const TokenSink&)>& produce);

  /// Whether `folder` holds all that `write` put there.
  static bool is_whole(const fs::path& folder);

  explicit TokenStore(const fs::path& folder);

  fs::path folder() const { return tokens_.path().parent_path(); }
  const Summary& summary() const { return summary_; }

  std::vector<int32_t> tokens(Range range) const;
  std::vector<uint8_t> ignored(Range range) const;

  /// The offset at which each of `documents` starts, and then the end of the last. No document is empty.
  std::vector<int64_t> boundaries(Range documents) const;

 private:
  Summary summary_;
  File tokens_;
  File ignored_;
  File boundaries_;
};

}  // namespace trainer
