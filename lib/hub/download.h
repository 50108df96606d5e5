#pragma once

#include <optional>
#include <string>

#include "hub/cache.h"
#include "hub/http.h"

namespace trainer::hub {

struct RemoteFile {
  std::string label;  ///< for messages
  std::string url;
  std::string etag;  ///< a safe file name; the content's SHA-256 or git id if it has that form
  std::optional<int64_t> size;
};

/// Makes `cache.blob(file.etag)` exist, whole and checked, going on from what an earlier attempt or process left.
/// Of several processes that want it, one downloads and the others wait. Where locks do not work each downloads to a
/// name of its own, which is slower and as safe. Returns the server's answer if it refuses.
std::optional<Response> download(Http& http, const Cache& cache, const RemoteFile& file);

}  // namespace trainer::hub
