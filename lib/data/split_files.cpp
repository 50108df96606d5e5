#include "data/split_files.h"

#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <map>

#include "base/error.h"
#include "base/log.h"
#include "config/sources.h"
#include "examples/remarks.h"
#include "readers/rows.h"
#include "readers/sources.h"

namespace trainer {
namespace {

struct Match {
  fs::path path;
  std::string identity;  ///< the same under each of the file's names
  std::string glob;      ///< empty for a file that is named outright
  SourceFiles* source = nullptr;
};

using Matches = std::vector<Match>;

std::string identity_of(const fs::path& file) {
  struct stat status{};
  if (::stat(files_behind(file).front().c_str(), &status) != 0) return file.string();
  return format_text("{} {}", status.st_dev, status.st_ino);
}

enum class Need { required, optional };

std::vector<SourceFiles> sources_of(const std::vector<std::string>& entries, const std::vector<DataSource>& maps,
                                    const DataConfig& config) {
  std::vector<SourceFiles> sources;
  for (const DataSource& source : all_sources(entries, maps))
    sources.push_back({source, source_config(config, source)});
  return sources;
}

Matches find_matches(const char* key, const std::vector<std::string>& entries, std::vector<SourceFiles>& sources,
                     Network network, Need need) {
  Matches matches;
  for (SourceFiles& each : sources) {
    const Symlinks links = each.config.is_version_1() ? Symlinks::passed_over : Symlinks::followed;
    for (const std::string& entry : std::span(entries).subspan(each.source.first, each.source.count)) {
      try {
        const std::string glob = is_glob(entry) ? entry : "";
        for (const fs::path& file :
             find_data_files(key, {entry}, need == Need::required ? network : Network::cache_only, links)) {
          matches.push_back({file, identity_of(file), glob, &each});
        }
      } catch (const InputError&) {
        if (need == Need::required) throw;
      }
    }
  }
  return matches;
}

std::map<std::string, Match> by_identity(const Matches& matches) {
  std::map<std::string, Match> found;
  for (const Match& match : matches) found.emplace(match.identity, match);
  return found;
}

/// "a.jsonl", or "a.jsonl and 2 more files"
std::string listed(const Matches& matches) {
  const int64_t more = std::ssize(matches) - 1;
  return matches.front().path.string() + (more > 0 ? " and " + counted(more, "more file") : "");
}

/// Returns what it removed.
Matches remove_if(Matches& matches, const std::function<bool(const Match&)>& goes) {
  Matches kept;
  Matches removed;
  for (Match& match : matches) (goes(match) ? removed : kept).push_back(std::move(match));
  matches = std::move(kept);
  return removed;
}

/// Only a file that is named outright more than once is read more than once by a source.
void drop_repeats(const char* key, Matches& matches) {
  std::map<std::pair<int64_t, std::string>, bool> by_glob;
  const Matches repeats = remove_if(matches, [&](const Match& match) {
    const auto [first, is_new] =
        by_glob.emplace(std::pair(match.source->source.first, match.identity), !match.glob.empty());
    return !is_new && (first->second || !match.glob.empty());
  });
  if (!repeats.empty()) log::info("{}: more than one match for {}; each file counts once.", key, listed(repeats));
}

/// Removes the globs' matches that `others` has too, unless by the very same glob.
void leave_out(const char* key, Matches& matches, const char* other_key, const Matches& others) {
  const auto theirs = by_identity(others);
  const Matches removed = remove_if(matches, [&](const Match& match) {
    const auto other = theirs.find(match.identity);
    return !match.glob.empty() && other != theirs.end() && other->second.glob != match.glob;
  });
  if (removed.empty()) return;
  if (matches.empty()) {
    throw SettingError(key, "matches only {}, which {} has too; give each side files of its own", listed(removed),
                       other_key);
  }
  log::info("{}: left out {}, which {} has.", key, listed(removed), other_key);
}

Matches shared_files(const Matches& train, Matches validation) {
  const auto trained = by_identity(train);
  return remove_if(validation, [&](const Match& match) { return trained.contains(match.identity); });
}

/// Refuses files whose rows would not be one record each, or would be published.
void check_private_files(const Matches& train, const Matches& validation) {
  if (const Matches shared = shared_files(train, validation); !shared.empty()) {
    refuse_private_validation(format_text("has {}, which is also in the private data.train", listed(shared)));
  }
  std::map<std::string, int> seen;
  for (const Match& match : train) {
    const DataConfig& config = match.source->config;
    if (config.split_text == TextSplit::none && is_plain_text(match.path, config)) {
      throw SettingError("data.train",
                         "has the text file {}, which has no records to protect; set data.split_text to lines or "
                         "paragraphs, or data.format if it is not text, or give each record a row of a .jsonl, .csv "
                         "or .parquet file",
                         match.path.string());
    }
    if (++seen[match.identity] == 1) continue;
    throw SettingError("data.train",
                       "has {} more than once, so its records would be protected less than epsilon says; name each "
                       "file once, and see that no globs overlap",
                       match.path.string());
  }
}

/// A run would read its own files back when it resumes.
void refuse_globs_into(const fs::path& output, const char* key, const std::vector<std::string>& entries) {
  constexpr std::array written{"metrics.jsonl",
                               "config.yaml",
                               "report.html",
                               "privacy.json",
                               "run.json",
                               "checkpoints/step-1/checkpoint.json",
                               "checkpoints/step-1/config.yaml",
                               "model/config.json",
                               "model/merges.txt",
                               "model/README.md",
                               "adapter/adapter_config.json",
                               "adapter/merges.txt",
                               "adapter/README.md"};
  for (const std::string& entry : entries) {
    const auto* name = std::ranges::find_if(written, [&](const char* n) { return would_match(entry, output / n); });
    if (name == written.end()) continue;
    throw SettingError("output",
                       "is {}, where the glob {} of {} would match what the run writes, such as {}; choose another "
                       "output, or narrow the glob",
                       output.string(), entry, key, *name);
  }
}

/// Gives each source its files, and removes those that are left with none.
void distribute(const char* key, const Matches& matches, std::vector<SourceFiles>& sources, Need need) {
  for (const Match& match : matches) match.source->files.push_back(match.path);
  std::erase_if(sources, [&](const SourceFiles& each) {
    if (!each.files.empty() || need == Need::optional) return each.files.empty();
    throw SettingError(key, "has the source {}, all of whose files belong to the other side; remove it",
                       each.source.name);
  });
}

}  // namespace

SplitFiles find_split_files(const DataConfig& config, const DataRequest& request) {
  if (!request.output.empty() && !request.validation_only && !config.is_version_1()) {
    refuse_globs_into(request.output, "data.train", config.train);
    refuse_globs_into(request.output, "data.validation", config.validation);
  }
  const bool needs_train = !request.validation_only || config.validation_fraction > 0;
  const Need need = needs_train ? Need::required : Need::optional;
  SplitFiles files{sources_of(config.train, config.train_sources, config),
                   sources_of(config.validation, config.validation_sources, config)};
  Matches validation =
      find_matches("data.validation", config.validation, files.validation, request.network, Need::required);
  Matches train = find_matches("data.train", config.train, files.train, request.network, need);
  if (request.is_private) {
    check_private_files(train, validation);
  } else if (!config.is_version_1()) {
    Matches outright = train;
    std::erase_if(outright, [](const Match& match) { return !match.glob.empty(); });
    drop_repeats("data.validation", validation);
    leave_out("data.validation", validation, "data.train", outright);
    if (needs_train) drop_repeats("data.train", train);
    if (needs_train) leave_out("data.train", train, "data.validation", validation);
  }
  const Matches shared = needs_train ? shared_files(train, validation) : Matches{};
  if (!shared.empty()) {
    log::warning("data.validation has {}, which data.train has too, so its loss is that of data that is trained on",
                 listed(shared));
  }
  distribute("data.validation", validation, files.validation, Need::required);
  distribute("data.train", train, files.train, need);
  files.are_shared = !shared.empty();
  return files;
}

void refuse_private_validation(std::string_view fault) {
  throw SettingError("data.validation",
                     "{}, and its loss is published without noise; name files that are public, or set it to null",
                     fault);
}

void refuse_private_settings(const DataConfig& config) {
  if (std::ranges::any_of(config.train_sources, [](const DataSource& source) { return source.weight.has_value(); })) {
    throw SettingError("data.train",
                       "has a source with a weight, but privacy needs every record to be drawn with the same chance; "
                       "remove the weights");
  }
  if (config.validation_fraction > 0) refuse_private_validation("is a fraction of the private records");
}

}  // namespace trainer
