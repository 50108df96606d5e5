#pragma once

#include <map>
#include <optional>
#include <string>

#include "base/files.h"

namespace trainer::hub {

/// What a commit holds, by file name.
struct ListedFile {
  int64_t size = 0;
  std::string git_id;
  std::string sha256;  ///< of files in large file storage
};
using Listing = std::map<std::string, ListedFile>;

/// One repository's part of the Hugging Face cache, laid out as huggingface_hub does it. Every write is atomic.
/// Arguments become paths, so they must have passed the checks of names.h.
class Cache {
 public:
  /// `type` is "models" or "datasets".
  Cache(const fs::path& root, const std::string& type, std::string id);

  fs::path snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }
  fs::path blob(const std::string& etag) const { return folder_ / "blobs" / etag; }
  fs::path lock(const std::string& etag) const;

  /// The commit that a branch or tag had when the hub was last asked.
  std::optional<std::string> commit_of(const std::string& revision) const;
  void record_commit(const std::string& revision, const std::string& commit) const;

  bool known_absent(const std::string& commit, const std::string& name) const;
  void record_absent(const std::string& commit, const std::string& name) const;

  std::optional<Listing> listing(const std::string& commit) const;
  void record_listing(const std::string& commit, const Listing& listing) const;

  /// Gives a finished blob its name in a snapshot.
  void link(const std::string& commit, const std::string& name, const std::string& etag) const;

 private:
  fs::path folder_;
};

/// Makes the folders above a path in the cache. If they cannot be written, the InputError says how to move the cache.
void make_parents(const fs::path& path);

}  // namespace trainer::hub
