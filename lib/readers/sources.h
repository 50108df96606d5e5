#pragma once

#include <string>
#include <vector>

#include "hub/repository.h"

namespace trainer {

/// What a glob does at a symbolic link to a folder, under `**`, and at one that leads nowhere.
enum class Symlinks { followed, passed_over };

/// The files that a list of paths, globs and hf://datasets/OWNER/NAME[@REVISION]/GLOB names, downloaded if need be.
/// They keep the order of the list; the matches of a glob are sorted. An entry that names no file is a SettingError
/// for `key`.
std::vector<fs::path> find_data_files(const std::string& key, const std::vector<std::string>& entries, Network network,
                                      Symlinks links = Symlinks::followed);

/// Whether an entry of such a list is a pattern, rather than the name of one file.
bool is_glob(const std::string& entry);

/// Whether `entry` is a local glob that would match `file` if that existed.
bool would_match(const std::string& entry, const fs::path& file);

}  // namespace trainer
