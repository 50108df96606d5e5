#pragma once

#include <memory>
#include <string>
#include <vector>

#include "hub/repository.h"

namespace trainer::hub {

struct Lookup {
  std::optional<fs::path> path;
  std::string doubt;  ///< with no path: empty if the file surely does not exist, else why that is unknown
};

/// Where a Repository's files come from. Names have been checked before they get here.
class Source {
 public:
  virtual ~Source() = default;
  virtual Lookup fetch(const std::string& name) = 0;
  virtual std::vector<std::string> names() = 0;
  virtual fs::path folder() const = 0;
  virtual std::string commit() const = 0;
};

/// One commit of a hub repository: from the cache where that is enough, else from the hub.
std::shared_ptr<Source> open_snapshot(const std::string& id, const std::string& revision, Repository::Kind kind,
                                      Network network);

}  // namespace trainer::hub
