#include "readers/sources.h"

#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "base/error.h"
#include "config/spelling.h"
#include "hub/names.h"
#include "readers/formats.h"
#include "readers/rows.h"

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

/// Finds the files that match a pattern, one part of its path after another.
struct Expansion {
  /// Goes on under `base`, from `part`.
  void expand(const fs::path& base, fs::path::iterator part) {
    std::error_code reason;
    if (part == end) {
      const fs::file_status status = fs::status(base, reason);
      if (fs::is_regular_file(status)) found.insert(base);
      if (std::error_code ignored; links == Symlinks::followed && reason && fs::is_symlink(base, ignored)) {
        throw fs::filesystem_error("a link leads nowhere", base, reason);
      }
      return;
    }
    const fs::path::iterator next = std::next(part);
    if (!has_wildcard(*part)) return expand(base / *part, next);
    const fs::path folder = base.empty() ? "." : base;
    if (!fs::is_directory(folder, reason)) return;
    const bool spans_folders = *part == "**";
    if (spans_folders && next != end) expand(base, next);
    open_folders.push_back(fs::canonical(folder));
    for (const auto& entry : fs::directory_iterator(folder)) {
      const fs::path name = entry.path().filename();
      if (!matches(*part, name)) continue;
      const bool descends = spans_folders && can_enter(entry);
      if (descends || !spans_folders || next == end) expand(base / name, descends ? part : next);
    }
    open_folders.pop_back();
  }

  bool can_enter(const fs::directory_entry& entry) const {
    std::error_code ignored;
    if (!entry.is_directory(ignored)) return false;
    if (!entry.is_symlink(ignored)) return true;
    // A link to a folder on the way here, or to one above, would lead round in a circle.
    const std::string target = (fs::canonical(entry) / "").string();
    const auto lies_below = [&](const fs::path& open) { return (open / "").string().starts_with(target); };
    return links == Symlinks::followed && std::ranges::none_of(open_folders, lies_below);
  }

  fs::path::iterator end;
  Symlinks links;
  Paths found;
  std::vector<fs::path> open_folders;
};

std::string hub_advice(const std::string& id) {
  return format_text(". For a data set of the hub, name its files, as in hf://datasets/{}/**/train-*.parquet", id);
}

Paths local_files(const std::string& key, const std::string& entry, Symlinks links) {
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
    const bool may_be_id = std::ranges::count(entry, '/') == 1 && hub::is_repository_id(entry) &&
                           format_of(path, {}) == DataFormat::text && !entry.ends_with(".txt");
    throw SettingError(key, "names {}: {}. Relative paths start at {}{}", entry, reason.message(),
                       fs::current_path().string(), may_be_id ? hub_advice(entry) : "");
  }
  Expansion expansion{path.end(), links};
  try {
    expansion.expand({}, path.begin());
  } catch (const fs::filesystem_error& error) {
    throw SettingError(key, "names {}, but {} cannot be read: {}", entry, error.path1().string(),
                       error.code().message());
  }
  if (expansion.found.empty()) {
    throw SettingError(key, "names {}, which matches no file. Relative paths start at {}", entry,
                       fs::current_path().string());
  }
  return expansion.found;
}

Paths hub_files(const std::string& key, const std::string& entry, Network network) {
  const std::optional<hub::DatasetPath> path = hub::parse_dataset_path(entry);
  if (!path) throw SettingError(key, "names {}, which is not of the form hf://datasets/OWNER/NAME/GLOB", entry);
  const Repository repository = Repository::open(path->id, path->revision, Repository::Kind::dataset, network);
  Paths found;
  for (const std::string& name : repository.list(path->glob)) {
    for (const fs::path& part : files_behind(name)) found.insert(repository.get(part));
  }
  if (found.empty()) {
    std::vector<std::string> names = repository.list("**");
    throw SettingError(key, "names {}, which matches none of the {} files of that data set; the nearest is {}", entry,
                       names.size(), nearest(path->glob, names));
  }
  return found;
}

}  // namespace

std::vector<fs::path> find_data_files(const std::string& key, const std::vector<std::string>& entries, Network network,
                                      Symlinks links) {
  std::vector<fs::path> files;
  for (const std::string& entry : entries) {
    const Paths found = entry.starts_with("hf://") ? hub_files(key, entry, network) : local_files(key, entry, links);
    for (const fs::path path : found) {
      // A .bin and its .idx are one data set, even where a glob matches both.
      const fs::path first = files_behind(path).front();
      if (first == path || !found.contains(first)) files.push_back(path);
    }
  }
  return files;
}

bool is_glob(const std::string& entry) {
  std::error_code ignored;
  return has_wildcard(entry) && !fs::is_regular_file(expand_home(entry), ignored);
}

bool would_match(const std::string& entry, const fs::path& file) {
  if (entry.starts_with("hf://") || !is_glob(entry)) return false;
  fs::path fixed = ".";
  fs::path pattern;
  for (const fs::path& part : expand_home(entry)) (pattern.empty() && !has_wildcard(part) ? fixed : pattern) /= part;
  std::error_code ignored;
  const auto real = [&](const fs::path& path) { return fs::weakly_canonical(fs::absolute(path), ignored); };
  // No wildcard matches the ".." with which a path that lies elsewhere begins.
  return hub::matches_glob(pattern.string(), real(file).lexically_relative(real(fixed)).string());
}

}  // namespace trainer
