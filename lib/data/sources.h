#pragma once

#include <string>
#include <vector>

#include "hub/repository.h"

namespace trainer {

/// The files that a list of paths, globs and hf://datasets/OWNER/NAME[@REVISION]/GLOB names, downloaded if need be.
/// They keep the order of the list; the matches of a glob are sorted. An entry that names no file is a SettingError
/// for `key`.
std::vector<fs::path> find_data_files(const std::string& key, const std::vector<std::string>& entries, Network network);

}  // namespace trainer
