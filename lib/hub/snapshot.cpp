#include <mutex>

#include "base/log.h"
#include "hub/names.h"
#include "hub/remote.h"
#include "hub/source.h"

namespace trainer::hub {
namespace {

class Snapshot final : public Source {
 public:
  Snapshot(const Settings& settings, const std::string& type, const std::string& id, Network network)
      : id_(id), root_(settings.cache), cache_(settings.cache, type, id), remote_(settings, type, id) {
    if (network == Network::cache_only) obstacle_ = "this process does not download";
    if (!settings.offline_by.empty()) obstacle_ = settings.offline_by + " forbids requests";
  }

  void pin(const std::string& revision, Repository::Kind kind) {
    std::optional<std::string> cached = is_commit(revision) ? revision : cache_.commit_of(revision);
    if (cached && !fs::is_directory(cache_.snapshot(*cached))) cached.reset();
    if (cached != revision && obstacle_.empty()) {
      try {
        commit_ = remote_.commit_of(revision);
        cache_.record_commit(revision, commit_);
      } catch (const Unreachable& error) {
        obstacle_ = error.what();
      } catch (const InputError& refusal) {
        if (!cached) throw;
        obstacle_ = refusal.what();
      }
      if (cached && commit_.empty()) log::warning("using the cached copy of {}, since {}", id_, obstacle_);
    }
    if (commit_.empty() && !cached) throw InputError("{}", not_cached(format_text("{} at {}", id_, revision)));
    if (commit_.empty()) commit_ = *cached;
    listing_ = cache_.listing(commit_);
    if (kind == Repository::Kind::model && cached != revision) learn_optional_files();
  }

  Lookup fetch(const std::string& name) override {
    const std::scoped_lock lock(mutex_);
    const fs::path path = folder() / name;
    if (fs::is_regular_file(path)) return {path};
    if (listing_ ? !listing_->contains(name) : cache_.known_absent(commit_, name)) return {};
    if (!obstacle_.empty()) {
      const std::string doubt = not_cached(id_ + "/" + name);
      if (listing_) throw InputError("{}", doubt);
      return {.doubt = doubt};
    }
    try {
      if (remote_.fetch(commit_, name, cache_)) return {path};
    } catch (const Unreachable& error) {
      obstacle_ = error.what();
      // If the revision was a cached commit, this was the first request, and the node may simply have no network.
      if (!listing_ && !remote_.has_answered()) return {.doubt = not_cached(id_ + "/" + name)};
      throw InputError("{}", not_cached(id_ + "/" + name));
    }
    if (listing_) throw InputError("the hub lists {} in {}, but does not serve it", name, id_);
    cache_.record_absent(commit_, name);
    return {};
  }

  std::vector<std::string> names() override {
    const std::scoped_lock lock(mutex_);
    try {
      load_listing();
    } catch (const Unreachable& error) {
      obstacle_ = error.what();
    }
    if (!listing_) {
      std::vector<std::string> names = names_below(folder());
      const std::string doubt = not_cached("the list of files in " + id_);
      if (names.empty()) throw InputError("{}", doubt);
      log::warning("only files that were downloaded before are seen: {}", doubt);
      return names;
    }
    std::vector<std::string> names;
    for (const auto& [name, file] : *listing_) names.push_back(name);
    return names;
  }

  fs::path folder() const override { return cache_.snapshot(commit_); }
  std::string commit() const override { return commit_; }

 private:
  void load_listing() {
    if (listing_ || !obstacle_.empty()) return;
    listing_ = remote_.listing(commit_);
    // The Python tools read the record too, so it gets no name that we would refuse.
    std::erase_if(*listing_, [](const auto& file) { return !stays_inside(file.first); });
    cache_.record_listing(commit_, *listing_);
  }

  /// A model's list is short, and lets a node with no network tell a file that does not exist from one not fetched.
  void learn_optional_files() {
    try {
      load_listing();
    } catch (const InputError&) {
      listing_.reset();  // Some mirrors serve no lists. Each file is then asked for by name.
    }
  }

  std::string not_cached(const std::string& what) const {
    return format_text(
        "{} is not in the cache {}, and {}. Run `trainer prepare` with this config on a machine that reaches the hub "
        "and shares that cache",
        what, root_.string(), obstacle_);
  }

  std::string id_;
  fs::path root_;
  Cache cache_;
  Remote remote_;
  std::string commit_;
  std::optional<Listing> listing_;
  std::string obstacle_;  ///< why the hub is not asked (any more), or empty
  std::mutex mutex_;
};

}  // namespace

std::shared_ptr<Source> open_snapshot(const std::string& id, const std::string& revision, Repository::Kind kind,
                                      Network network) {
  auto snapshot = std::make_shared<Snapshot>(Settings::from_environment(),
                                             kind == Repository::Kind::model ? "models" : "datasets", id, network);
  snapshot->pin(revision, kind);
  return snapshot;
}

}  // namespace trainer::hub
