#include "data/token_cache.h"

#include <sys/file.h>
#include <sys/stat.h>

#include <chrono>
#include <cstring>

#include "base/error.h"
#include "base/log.h"
#include "base/meter.h"
#include "data/digest.h"
#include "data/rows.h"

// CACHE/tokens/KEY/NAME is a TokenStore. KEY stands for the files and the settings. NAME stands for the tokenizer, or
// is "ids" where none was needed, so that finding such an entry loads none.
namespace trainer {
namespace {

using namespace std::chrono_literals;

/// Raise it whenever the same inputs would give other bytes.
constexpr int64_t format_version = 1;

void add_file(Digest& key, const fs::path& path) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) throw InputError("cannot read {}: {}", path.string(), std::strerror(errno));
  key.add(fs::canonical(path).string()).add(path.filename().string()).add(status.st_size);
  // The change time also moves when a copy restores the modification time.
  for (const timespec& time : {status.st_mtim, status.st_ctim}) key.add(time.tv_sec).add(time.tv_nsec);
}

std::string key_of(const std::vector<fs::path>& files, const Encoding& encoding) {
  const DataConfig& config = encoding.config;
  Digest key;
  key.add(format_version).add(encoding.vocabulary).add(int64_t{encoding.add_bos}).add(int64_t{config.append_eos});
  key.add(config.text_field).add(config.messages_field).add(config.chat ? static_cast<int64_t>(*config.chat) : -1);
  for (const auto* form : {&config.prompt, &config.completion, &config.roles.system, &config.roles.user,
                           &config.roles.assistant, &config.roles.tool}) {
    key.add(form->value_or(""));
  }
  for (const fs::path& file : files) {
    for (const fs::path& part : files_behind(file)) add_file(key, part);
  }
  return key.hex();
}

std::string name_for(const Tokenizer& tokenizer) { return Digest().add(tokenizer.fingerprint()).hex(); }

std::optional<TokenStore> find_entry(const fs::path& folder, const Encoding& encoding) {
  if (TokenStore::is_whole(folder / "ids")) return TokenStore(folder / "ids");
  std::error_code missing;
  if (!fs::exists(folder / "needs-tokenizer", missing)) return std::nullopt;
  const fs::path entry = folder / name_for(encoding.tokenizer());
  return TokenStore::is_whole(entry) ? std::optional(TokenStore(entry)) : std::nullopt;
}

/// The lock only saves work. Where the file system ignores it, each job builds and the first rename wins.
File wait_for_other_builders(const fs::path& folder) {
  File lock(folder / "lock", File::Mode::write);
  if (::flock(lock.descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    log::info("waiting for another job that tokenizes the same data, in {}", folder.string());
    ::flock(lock.descriptor(), LOCK_EX);
  }
  return lock;
}

/// Removes what killed jobs left.
void remove_abandoned(const fs::path& root) {
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(root, error)) {
    if (entry.path().extension() != ".partial") continue;
    const auto written = fs::last_write_time(entry.path() / "tokens", error);
    if (!error && fs::file_time_type::clock::now() - written > 1h) fs::remove_all(entry.path(), error);
  }
}

/// A folder that is removed unless it has been renamed.
struct Draft {
  explicit Draft(const fs::path& beside) : path(temporary_beside(beside)) {
    fs::create_directory(path);
    fs::permissions(path, fs::perms::owner_all);
  }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }

  fs::path path;
};

void write_with_progress(const fs::path& folder, const std::vector<fs::path>& files, const Encoding& encoding) {
  Meter meter("Tokenizing", std::nullopt, "tokens");
  TokenStore::write(folder, encoding.vocabulary, [&](const TokenSink& store) {
    encode_files(files, encoding, [&](const TokenRun& run) {
      store(run);
      meter.add(std::ssize(run.tokens));
    });
  });
}

TokenStore build_entry(const fs::path& folder, const std::vector<fs::path>& files, const Encoding& encoding) {
  const Draft draft(folder);
  fs::path entry = folder / "ids";
  Encoding watched = encoding;
  watched.tokenizer = [&] {
    Tokenizer tokenizer = encoding.tokenizer();
    entry = folder / name_for(tokenizer);
    const File marker(folder / "needs-tokenizer", File::Mode::write);
    return tokenizer;
  };
  write_with_progress(draft.path, files, watched);
  if (fs::exists(entry) && !TokenStore::is_whole(entry)) fs::remove_all(entry);
  try {
    publish(draft.path, entry);
  } catch (const Error&) {
    if (!TokenStore::is_whole(entry)) throw;
  }
  return TokenStore(entry);
}

}  // namespace

TokenStore cached_tokens(const std::vector<fs::path>& files, const Encoding& encoding) {
  const fs::path root = expand_home(encoding.config.cache) / "tokens";
  const fs::path folder = root / key_of(files, encoding);
  if (auto store = find_entry(folder, encoding)) return std::move(*store);

  std::error_code error;
  fs::create_directories(root, error);
  // Tokens give the text away, so only their owner may read them.
  if (error || (::mkdir(folder.c_str(), 0700) != 0 && errno != EEXIST)) {
    throw SettingError("data.cache", "is {}, where no folder can be made: {}; name a writable folder",
                       encoding.config.cache, error ? error.message() : std::strerror(errno));
  }
  const File lock = wait_for_other_builders(folder);
  if (auto store = find_entry(folder, encoding)) return std::move(*store);
  remove_abandoned(root);
  return build_entry(folder, files, encoding);
}

}  // namespace trainer
