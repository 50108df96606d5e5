#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/files.h"

namespace trainer {

namespace hub {
class Source;
}

enum class Network { allowed, cache_only };

/// A local folder, or a Hugging Face repository pinned to one commit and kept in the cache that the Python tools use.
/// Copies are cheap, and threads may share one. File names are relative and use '/'; one that would leave the
/// repository is an InputError. So is a repository that is gated, missing or out of reach, and the message says which.
class Repository {
 public:
  enum class Kind { model, dataset };
  using Network = trainer::Network;

  /// An existing folder wins over a hub id. If the hub does not answer, the cached commit of `revision` is used.
  /// A revision that is a cached commit needs no request.
  static Repository open(const std::string& folder_or_id, const std::string& revision = "main", Kind kind = Kind::model,
                         Network network = Network::allowed);

  /// Downloads the file if need be. Empty if the repository has no such file; also, with a warning, if the hub cannot
  /// be asked and the cache does not record whether it has.
  std::optional<fs::path> find(const std::string& name) const;

  /// Like `find`, for a file that must be there.
  fs::path get(const std::string& name) const;

  /// The sorted names that match `glob`, where `*`, `?` and `[a-z]` stay within a folder and `**` spans folders.
  /// Downloads none of them. Works without the network once it has worked with it.
  std::vector<std::string> list(const std::string& glob) const;

  /// Downloads the first of: model.safetensors, pytorch_model.bin (each whole, or an index with its shards), an
  /// adapter's weights. Returns `folder()`.
  fs::path fetch_weights() const;

  /// Where the files are, under their names in the repository.
  fs::path folder() const;

  /// Empty for a local folder.
  std::string commit() const;

  /// The folder or id as it was given, for messages.
  const std::string& name() const { return name_; }

 private:
  Repository(std::string name, std::shared_ptr<hub::Source> source);

  std::string name_;
  std::shared_ptr<hub::Source> source_;
};

}  // namespace trainer
