#include "data/sources.h"

#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "base/error.h"
#include "config/spelling.h"
#include "data/rows.h"

namespace trainer {
namespace {

using Paths = std::set<std::string>;

bool has_wildcard(const std::string& pattern) { return pattern.find_first_of("*?[") != std::string::npos; }

bool matches(const std::string& pattern, const std::string& name) {
  const auto with_lower_extensions = [](const std::string& text) {
    const size_t dot = std::min(text.find('.'), text.size());
    return text.substr(0, dot) + lower_case(text.substr(dot));
  };
  return ::fnmatch(pattern.c_str(), name.c_str(), FNM_PERIOD) == 0 ||
         ::fnmatch(with_lower_extensions(pattern).c_str(), with_lower_extensions(name).c_str(), FNM_PERIOD) == 0;
}

/// Adds the files under `base` that match the parts of a pattern from `part` on.
void expand(const fs::path& base, fs::path::iterator part, const fs::path::iterator& end, Paths& found) {
  std::error_code ignored;
  if (part == end) {
    if (fs::is_regular_file(base, ignored)) found.insert(base);
    return;
  }
  const fs::path::iterator next = std::next(part);
  if (!has_wildcard(*part)) return expand(base / *part, next, end, found);
  const fs::path folder = base.empty() ? "." : base;
  if (!fs::is_directory(folder, ignored)) return;
  const bool spans_folders = *part == "**";
  if (spans_folders && next != end) expand(base, next, end, found);
  for (const auto& entry : fs::directory_iterator(folder)) {
    const fs::path name = entry.path().filename();
    if (!matches(*part, name)) continue;
    const bool descends = spans_folders && entry.is_directory(ignored) && !entry.is_symlink(ignored);
    if (descends || !spans_folders || next == end) expand(base / name, descends ? part : next, end, found);
  }
}

Paths local_files(const std::string& key, const std::string& entry) {
  const fs::path path = expand_home(entry);
  std::error_code reason;
  const fs::file_status status = fs::status(path, reason);
  if (fs::is_regular_file(status)) return {path};
  if (fs::is_directory(status)) {
    throw SettingError(key, "names the folder {}; name its files with a glob, such as {}", entry,
                       (fs::path(entry) / "*.jsonl").string());
  }
  if (fs::exists(status)) throw SettingError(key, "names {}, which is a pipe or device; save it to a file", entry);
  if (std::error_code ignored; fs::exists(path.string() + ".idx", ignored)) return {path.string() + ".idx"};
  if (!has_wildcard(entry)) {
    throw SettingError(key, "names {}: {}. Relative paths start at {}", entry, reason.message(),
                       fs::current_path().string());
  }
  Paths found;
  try {
    expand({}, path.begin(), path.end(), found);
  } catch (const fs::filesystem_error& error) {
    throw SettingError(key, "names {}, but {} cannot be listed: {}", entry, error.path1().string(),
                       error.code().message());
  }
  if (found.empty()) {
    throw SettingError(key, "names {}, which matches no file. Relative paths start at {}", entry,
                       fs::current_path().string());
  }
  return found;
}

Paths hub_files(const std::string& key, const std::string& entry, Network network) {
  constexpr std::string_view prefix = "hf://datasets/";
  const size_t owner_end = entry.find('/', prefix.size());
  const size_t id_end = owner_end == std::string::npos ? owner_end : entry.find('/', owner_end + 1);
  if (!entry.starts_with(prefix) || id_end == std::string::npos || id_end + 1 == entry.size()) {
    throw SettingError(key, "names {}, which is not of the form hf://datasets/OWNER/NAME/GLOB", entry);
  }
  const std::string id = entry.substr(prefix.size(), id_end - prefix.size());
  const size_t at = id.find('@');
  const std::string revision = at == std::string::npos ? "main" : id.substr(at + 1);
  const Repository repository = Repository::open(id.substr(0, at), revision, Repository::Kind::dataset, network);
  Paths found;
  for (const std::string& name : repository.list(entry.substr(id_end + 1))) {
    for (const fs::path& part : files_behind(name)) found.insert(repository.get(part));
  }
  if (found.empty()) {
    std::vector<std::string> names = repository.list("**");
    throw SettingError(key, "names {}, which matches none of the {} files of that data set; the nearest is {}", entry,
                       names.size(), nearest(entry.substr(id_end + 1), names));
  }
  return found;
}

}  // namespace

std::vector<fs::path> find_data_files(const std::string& key, const std::vector<std::string>& entries,
                                      Network network) {
  std::vector<fs::path> files;
  for (const std::string& entry : entries) {
    const Paths found = entry.starts_with("hf://") ? hub_files(key, entry, network) : local_files(key, entry);
    for (const fs::path path : found) {
      // A .bin and its .idx are one data set, even where a glob matches both.
      const fs::path first = files_behind(path).front();
      if (first == path || !found.contains(first)) files.push_back(path);
    }
  }
  return files;
}

}  // namespace trainer
