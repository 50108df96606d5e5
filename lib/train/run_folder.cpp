#include "train/run_folder.h"

#include <unistd.h>

#include <nlohmann/json.hpp>

#include "base/log.h"
#include "checkpoint/history.h"
#include "report/journal.h"
#include "train/results.h"

namespace trainer {
namespace {

using Json = nlohmann::ordered_json;

constexpr const char* record_name = "run.json";
constexpr const char* config_name = "config.yaml";
constexpr const char* metrics_name = "metrics.jsonl";
constexpr const char* ledger_name = "privacy.json";
constexpr const char* checkpoints_name = "checkpoints";
constexpr std::array result_names{"model", "adapter"};

std::string to_text(const EarlierRun& run) {
  const Json json{{"written_by", "trainer"},
                  {"result_step", run.result_step ? Json(*run.result_step) : Json()},
                  {"run", run.record.notes},
                  {"config", run.record.config}};
  return json.dump(1) + '\n';
}

std::optional<EarlierRun> from_text(const std::string& text) try {
  const Json json = Json::parse(text);
  if (json.at("written_by") != "trainer") return {};
  EarlierRun run{{json.at("config"), json.at("run")}};
  if (const Json& step = json.at("result_step"); !step.is_null()) run.result_step = step.get<int64_t>();
  return run;
} catch (const Json::exception&) {
  return {};
}

std::optional<EarlierRun> read_record(const fs::path& run) {
  if (!fs::is_regular_file(run / record_name)) return {};
  return from_text(read_text(run / record_name));
}

/// The result that run.json vouches for, if it is there.
std::optional<fs::path> own_result(const fs::path& run, const std::optional<EarlierRun>& recorded) {
  if (!recorded || !recorded->result_step) return {};
  const fs::path result = run / result_name(recorded->record.parsed_config());
  return fs::exists(result) ? std::optional(result) : std::nullopt;
}

void refuse_foreign_files(const fs::path& run) {
  const std::optional<EarlierRun> recorded = read_record(run);
  std::vector<std::string> foreign;
  const auto check = [&](const char* name) {
    if (fs::exists(fs::symlink_status(run / name))) foreign.emplace_back(name);
  };
  if (!recorded) check(record_name);
  // Checkpoints that were copied here are enough to resume from.
  if (!recorded && read_history(run / checkpoints_name).empty()) {
    for (const char* name : {config_name, metrics_name, page_name}) check(name);
    for (const char* name : {checkpoints_name, report_folder_name, events_folder_name}) {
      if (!fs::is_directory(run / name) || !fs::is_empty(run / name)) check(name);
    }
  }
  for (const char* name : result_names) {
    if (own_result(run, recorded) != run / name) check(name);
  }
  if (foreign.empty()) return;
  throw SettingError("output",
                     "is {}, which holds {} that the trainer did not write; move {}, or choose another folder",
                     run.string(), list_of(foreign, "and"), foreign.size() > 1 ? "them" : "it");
}

std::optional<EarlierRun> earlier_run(const fs::path& run) {
  std::optional<EarlierRun> recorded = read_record(run);
  if (own_result(run, recorded)) return recorded;
  if (const auto history = read_history(run / checkpoints_name); !history.empty()) {
    return EarlierRun{{history.front().info.config, history.front().info.notes}};
  }
  if (!recorded || list_checkpoints(run / checkpoints_name).empty()) return {};
  return EarlierRun{recorded->record};
}

/// Removes what `temporary_beside` named after any of `names`.
void remove_partials(const fs::path& folder, std::initializer_list<std::string_view> names) {
  if (!fs::is_directory(folder)) return;
  for (const fs::path& path : std::vector<fs::path>(fs::directory_iterator(folder), {})) {
    const std::string name = path.filename();
    const auto is_for = [&](std::string_view start) { return name.starts_with(std::format(".{}", start)); };
    std::error_code ignored;
    if (name.ends_with(".partial") && std::ranges::any_of(names, is_for)) fs::remove_all(path, ignored);
  }
}

/// The first of STEM-N that is free, from N = `first`.
fs::path numbered(const std::string& stem, int first) {
  while (fs::exists(fs::symlink_status(std::format("{}-{}", stem, first)))) ++first;
  return std::format("{}-{}", stem, first);
}

/// Renames to `name`, or to NAME-2 and so on if that is taken.
fs::path keep_as(const fs::path& path, const std::string& name) {
  fs::path kept = fs::exists(name) ? numbered(name, 2) : fs::path(name);
  publish(path, kept);
  return kept;
}

/// What is wrong with this rank's share of the checkpoint, if anything.
std::string damage_in(const fs::path& path, const Ranks& ranks, std::optional<Checkpoint>& checkpoint) try {
  checkpoint.emplace(path).verify(ranks.rank(), ranks.size());
  return "";
} catch (const DamageError& error) {
  return error.what();
}

}  // namespace

std::optional<fs::path> newest_weights(const fs::path& run) {
  for (const char* name : result_names) {
    if (fs::is_directory(run / name)) return run / name;
  }
  const std::optional<Checkpoint> checkpoint = newest_whole_checkpoint(run / checkpoints_name);
  return checkpoint ? std::optional(checkpoint->folder()) : std::nullopt;
}

RunFolder::RunFolder(const RunConfig& config, Ranks ranks) : path_(config.output), ranks_(std::move(ranks)) {}

fs::path RunFolder::checkpoints() const { return path_ / checkpoints_name; }
fs::path RunFolder::metrics() const { return path_ / metrics_name; }
fs::path RunFolder::ledger() const { return path_ / ledger_name; }

void RunFolder::on_leader(const std::function<void()>& work) const {
  ranks_.together([&] {
    if (ranks_.leads()) work();
  });
}

std::string RunFolder::ask_leader(const std::function<std::string()>& question) const {
  std::string answer;
  on_leader([&] { answer = question(); });
  return ranks_.broadcast(answer);
}

bool RunFolder::exists() const {
  std::error_code ignored;
  return !ask_leader([&] { return fs::exists(path_, ignored) ? "yes" : ""; }).empty();
}

void RunFolder::lock() {
  std::error_code error;
  fs::create_directories(path_, error);
  for (const fs::path& folder : {path_, checkpoints()}) {
    if (error || access(folder.c_str(), R_OK | W_OK | X_OK) == 0 || errno == ENOENT) continue;
    error.assign(errno, std::generic_category());
  }
  if (error) {
    throw SettingError("output", "is {}, where nothing can be written: {}; choose another folder", path_.string(),
                       error.message());
  }
  // A folder that was never a run's is refused before it gets a lock file.
  if (!read_record(path_)) refuse_foreign_files(path_);
  lock_.emplace(path_);
  refuse_foreign_files(path_);
  remove_partials(path_, {"model.", "adapter.", record_name, config_name, page_name, ledger_name});
  remove_partials(path_ / report_folder_name, {facts_name});
  remove_partials(checkpoints(), {"step-"});
}

std::optional<EarlierRun> RunFolder::claim() {
  return from_text(ask_leader([&] {
    if (!lock_) lock();
    const std::optional<EarlierRun> earlier = earlier_run(path_);
    return earlier ? to_text(*earlier) : "";
  }));
}

void RunFolder::move_aside() {
  on_leader([&] {
    // If the output is a link to a larger disk, both the old run and the new one stay on that disk.
    const fs::path real = fs::canonical(path_);
    const fs::path old = numbered(real.string() + ".old", 1);
    publish(real, old);
    lock_.reset();
    fs::create_directory(real);
    lock();
    log::info("The earlier run is now in {}.", old.string());
  });
}

std::optional<Checkpoint> RunFolder::resume_point() const {
  while (true) {
    const std::string newest = ask_leader([&] {
      const std::vector<fs::path> paths = list_checkpoints(checkpoints());
      return paths.empty() ? "" : paths.front().string();
    });
    if (newest.empty()) return {};
    std::optional<Checkpoint> checkpoint;
    std::string mine;
    ranks_.together([&] { mine = damage_in(newest, ranks_, checkpoint); });
    const std::string damage = std::ranges::max(ranks_.gather(mine));
    if (damage.empty()) return checkpoint;
    on_leader([&] {
      log::warning("{}. That checkpoint is passed over, and renamed to {}.", damage,
                   keep_as(newest, newest + ".damaged").filename().string());
    });
  }
}

void RunFolder::begin(const RunRecord& record) const {
  on_leader([&] {
    const std::optional<EarlierRun> recorded = read_record(path_);
    if (const std::optional<fs::path> result = own_result(path_, recorded)) {
      const fs::path kept = keep_as(*result, std::format("{}-step-{}", result->string(), *recorded->result_step));
      log::info("The earlier result is kept as {}.", kept.string());
    }
    // The record comes first, since it is what marks the other files as the trainer's.
    write_atomically(path_ / record_name, to_text({record}));
    write_atomically(path_ / config_name, record.config);
  });
}

void RunFolder::expect_result(const RunRecord& record, int64_t step) const {
  on_leader([&] {
    check_lock();
    write_atomically(path_ / record_name, to_text({record, step}));
  });
}

void RunFolder::keep_last_checkpoint() const {
  on_leader([&] { prune_checkpoints(checkpoints(), 1); });
}

void RunFolder::check_lock() const {
  if (lock_) lock_->check();
}

void RunFolder::write_ledger(const std::string& text) const {
  check_lock();
  write_atomically(ledger(), text);
}

bool RunFolder::lacks_ledger() const {
  return !ask_leader([&] { return read_record(path_) && !fs::exists(ledger()) ? "yes" : ""; }).empty();
}

}  // namespace trainer
