#include "hub/repository.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"
#include "base/log.h"
#include "hub/names.h"
#include "hub/source.h"

namespace trainer {
namespace {

class LocalFolder final : public hub::Source {
 public:
  explicit LocalFolder(fs::path path) : path_(std::move(path)) {}

  hub::Lookup fetch(const std::string& name) override {
    return fs::is_regular_file(path_ / name) ? hub::Lookup{path_ / name} : hub::Lookup{};
  }
  std::vector<std::string> names() override { return hub::names_below(path_); }
  fs::path folder() const override { return path_; }
  std::string commit() const override { return ""; }

 private:
  fs::path path_;
};

std::string checked(const std::string& name, const std::string& origin) {
  if (!hub::stays_inside(name)) {
    throw InputError("{}: '{}' is not the name of a file inside that folder", origin, hub::printable(name));
  }
  return name;
}

std::set<std::string> shards_in(const fs::path& index) {
  std::set<std::string> shards;
  try {
    const auto content = nlohmann::json::parse(read_text(index));
    for (const auto& shard : content.at("weight_map")) shards.insert(checked(shard.get<std::string>(), index));
  } catch (const nlohmann::json::exception& error) {
    throw InputError("{} needs a weight_map from tensor names to file names: {}", index.string(),
                     hub::printable(error.what()));
  }
  return shards;
}

}  // namespace

Repository::Repository(std::string name, std::shared_ptr<hub::Source> source)
    : name_(std::move(name)), source_(std::move(source)) {}

Repository Repository::open(const std::string& folder_or_id, const std::string& revision, Kind kind, Network network) {
  const fs::path path = expand_home(folder_or_id);
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (fs::is_directory(status)) return {folder_or_id, std::make_shared<LocalFolder>(path)};
  if (fs::exists(status)) throw InputError("{} is a file; name the folder that holds it", folder_or_id);
  if (!hub::is_repository_id(folder_or_id)) {
    throw InputError("'{}' is neither a folder ({}) nor a hub id of the form OWNER/NAME", hub::printable(folder_or_id),
                     error.message());
  }
  if (!hub::stays_inside(revision)) {
    throw InputError("the revision '{}' of {} is not the name of a branch, a tag or a commit", hub::printable(revision),
                     folder_or_id);
  }
  return {folder_or_id, hub::open_snapshot(folder_or_id, revision, kind, network)};
}

std::optional<fs::path> Repository::find(const std::string& name) const {
  hub::Lookup found = source_->fetch(checked(name, name_));
  if (!found.doubt.empty()) log::warning("going on without a file that may exist: {}", found.doubt);
  return std::move(found.path);
}

fs::path Repository::get(const std::string& name) const {
  const hub::Lookup found = source_->fetch(checked(name, name_));
  if (found.path) return *found.path;
  if (!found.doubt.empty()) throw InputError("{}", found.doubt);
  throw InputError("{} has no file {}", name_, name);
}

std::vector<std::string> Repository::list(const std::string& glob) const {
  std::vector<std::string> names = source_->names();
  std::erase_if(names, [&](const std::string& name) { return name != glob && !hub::matches_glob(glob, name); });
  std::ranges::sort(names);
  return names;
}

fs::path Repository::fetch_weights() const {
  const std::vector<std::string> candidates{"model.safetensors",         "model.safetensors.index.json",
                                            "pytorch_model.bin",         "pytorch_model.bin.index.json",
                                            "adapter_model.safetensors", "adapter_model.bin"};
  std::string doubt;
  for (const std::string& name : candidates) {
    const hub::Lookup found = source_->fetch(name);
    if (doubt.empty()) doubt = found.doubt;
    if (!found.path) continue;
    if (name.ends_with(".json")) {
      for (const std::string& shard : shards_in(*found.path)) get(shard);
    }
    return folder();
  }
  if (!doubt.empty()) throw InputError("{}", doubt);
  throw InputError("{} has no weights: none of {}", name_, list_of(candidates));
}

fs::path Repository::folder() const { return source_->folder(); }
std::string Repository::commit() const { return source_->commit(); }

}  // namespace trainer
