#include "hub/cache.h"

#include <unistd.h>

#include <cstring>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "hub/names.h"

namespace trainer::hub {
namespace {

/// Records only save requests, so a cache that someone else filled and we may not write is still usable.
void record(const fs::path& path, std::string_view content) {
  try {
    make_parents(path);
    write_atomically(path, content);
  } catch (const Error& error) {
    log::warning("{}", error.what());
  }
}

}  // namespace

Cache::Cache(const fs::path& root, const std::string& type, std::string id) {
  if (const size_t slash = id.find('/'); slash != std::string::npos) id.replace(slash, 1, "--");
  folder_ = root / (type + "--" + id);
}

fs::path Cache::lock(const std::string& etag) const {
  return folder_.parent_path() / ".locks" / folder_.filename() / (etag + ".lock");
}

std::optional<std::string> Cache::commit_of(const std::string& revision) const {
  const fs::path path = folder_ / "refs" / revision;
  if (!fs::is_regular_file(path)) return std::nullopt;
  std::string commit = read_text(path).substr(0, 40);
  return is_commit(commit) ? std::optional(std::move(commit)) : std::nullopt;
}

void Cache::record_commit(const std::string& revision, const std::string& commit) const {
  if (revision != commit && commit_of(revision) != commit) record(folder_ / "refs" / revision, commit);
  std::error_code read_only;
  fs::create_directories(snapshot(commit), read_only);
}

bool Cache::known_absent(const std::string& commit, const std::string& name) const {
  return fs::is_regular_file(folder_ / ".no_exist" / commit / name);
}

void Cache::record_absent(const std::string& commit, const std::string& name) const {
  record(folder_ / ".no_exist" / commit / name, "");
}

std::optional<Listing> Cache::listing(const std::string& commit) const {
  const fs::path path = folder_ / "trees" / (commit + ".json");
  if (::access(path.c_str(), R_OK) != 0) return std::nullopt;
  try {
    const auto tree = nlohmann::json::parse(read_text(path));
    if (tree.at("format_version") != 1) return std::nullopt;
    Listing listing;
    for (const auto& [name, file] : tree.at("files").items()) {
      listing[name] = {file.at("size"), file.at("blob_id"), file.value("lfs_sha256", "")};
    }
    return listing;
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;  // The hub is asked again, and its answer replaces the damaged file.
  }
}

void Cache::record_listing(const std::string& commit, const Listing& listing) const {
  auto files = nlohmann::json::object();
  for (const auto& [name, file] : listing) {
    files[name] = {{"size", file.size}, {"blob_id", file.git_id}};
    if (!file.sha256.empty()) files[name].update({{"lfs_sha256", file.sha256}, {"lfs_size", file.size}});
  }
  record(folder_ / "trees" / (commit + ".json"), nlohmann::json{{"format_version", 1}, {"files", files}}.dump());
}

void Cache::link(const std::string& commit, const std::string& name, const std::string& etag) const {
  const fs::path path = snapshot(commit) / name;
  make_parents(path);
  const fs::path temporary = temporary_beside(blob(etag));
  std::error_code no_links;
  fs::create_symlink(blob(etag).lexically_relative(path.parent_path()), temporary, no_links);
  if (no_links) fs::copy_file(blob(etag), temporary);
  publish(temporary, path);
}

void make_parents(const fs::path& path) {
  const fs::path folder = path.parent_path();
  std::error_code error;
  fs::create_directories(folder, error);
  if (error || ::access(folder.c_str(), W_OK) != 0) {
    throw InputError("cannot write {}: {}; set HF_HUB_CACHE to a folder that you can write", folder.string(),
                     error ? error.message() : std::strerror(errno));
  }
}

}  // namespace trainer::hub
