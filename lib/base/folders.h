#pragma once

#include <functional>
#include <vector>

#include "base/files.h"

/// Changes to folders that users may have made, mounted, closed to others or put their own files in.
namespace trainer {

/// Whether anything has this name, be it a link that leads nowhere.
bool is_taken(const fs::path& path);

/// What a folder holds, sorted. Nothing if it is no folder.
std::vector<fs::path> entries_of(const fs::path& folder);

/// The first of STEM-N that is not taken, from N = `first`.
fs::path numbered(const std::string& stem, int first);

/// Makes a folder that admits the same people as `like`.
void make_folder_like(const fs::path& folder, const fs::path& like);

/// Whether `path` can be renamed into `folder`: both are on one mount, and `folder` can be written.
bool can_move(const fs::path& path, const fs::path& folder);

/// `fill` writes into a draft. If `folder` is missing, the draft takes its name. Otherwise the folder itself stays, and
/// the draft's entries move into it, those named in `last` at the end; none replaces anything. If `fill` throws or a
/// signal ends the process, no file is left.
void write_folder(const fs::path& folder, const std::vector<std::string>& last,
                  const std::function<void(const fs::path&)>& fill);

}  // namespace trainer
