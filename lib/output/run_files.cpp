#include "output/run_files.h"

#include <nlohmann/json.hpp>

#include "base/folders.h"
#include "checkpoint/history.h"
#include "config/describe.h"
#include "config/load.h"
#include "privacy/ledger.h"
#include "report/journal.h"
#include "report/model_card.h"
#include "report/page.h"

namespace trainer {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::array result_names{"model", "adapter"};

/// Empty if it is no file.
std::string start_of(const fs::path& path) {
  if (!fs::is_regular_file(path)) return "";
  std::string start(512, '\0');
  start.resize(File(path, File::Mode::read).read_some(0, start.data(), std::ssize(start)));
  return start;
}

bool is_own_metrics(const fs::path& path) {
  const std::string start = start_of(path);
  const auto has = [&](const char* key) { return start.find(format_text(",\"{}\":", key)) != std::string::npos; };
  return start.starts_with("{\"step\":") &&
         (has("step_seconds") || has("epsilon") || has("eval_perplexity") || has("eval_reward_accuracy"));
}

bool is_own_ledger(const fs::path& path) try {
  Ledger::from_json(read_text(path), path);
  return true;
} catch (const InputError&) {
  return false;
}

bool is_earlier_result(const fs::path& folder) {
  const std::string name = folder.filename();
  const auto is_of = [&](const char* result) { return name.starts_with(format_text("{}-step-", result)); };
  return std::ranges::any_of(result_names, is_of) && fs::is_regular_file(folder / "README.md") &&
         training_section_of(read_text(folder / "README.md"));
}

/// Whole or damaged.
bool is_own_checkpoint(const fs::path& path) {
  return path.filename().string().starts_with("step-") && fs::is_directory(path) &&
         (Checkpoint::is_one(path) || fs::is_empty(path) || fs::exists(path / "checkpoint.xxh3"));
}

}  // namespace

int64_t EarlierRun::step_of_weights() const {
  return record.notes.contains(weights_step_note) ? std::stoll(record.note(weights_step_note)) : result_step.value();
}

std::string EarlierRun::to_json() const {
  const Json json{{"written_by", "trainer"},
                  {"result_step", result_step ? Json(*result_step) : Json()},
                  {"run", record.notes},
                  {"config", record.config}};
  return json.dump(1) + '\n';
}

std::optional<EarlierRun> EarlierRun::from_json(const std::string& text) try {
  const Json json = Json::parse(text);
  if (json.at("written_by") != "trainer") return {};
  EarlierRun run{{json.at("config"), json.at("run")}};
  if (const Json& step = json.at("result_step"); !step.is_null()) run.result_step = step.get<int64_t>();
  return run;
} catch (const Json::exception&) {
  return {};
}

std::optional<EarlierRun> read_record(const fs::path& run) {
  if (std::error_code missing; !fs::is_regular_file(run / record_name, missing)) return {};
  return EarlierRun::from_json(read_text(run / record_name));
}

RunSummary read_summary(const std::string& name) {
  const fs::path folder = expand_home(name);
  if (std::error_code missing; !fs::is_regular_file(folder / metrics_name, missing)) {
    throw InputError("{} is not a folder with a metrics.jsonl; name the output folder of a run that has started", name);
  }
  RunSummary run{.name = name.size() > 1 && name.ends_with('/') ? name.substr(0, name.size() - 1) : name};
  if (const std::optional<EarlierRun> recorded = read_record(folder)) {
    run.config = flatten(recorded->record.parsed_config());
  } else if (const fs::path config = folder / config_name; fs::exists(config)) {
    run.config = flatten(parse_config(read_text(config), config.string()));
  }
  read_journal(folder / metrics_name, run);
  return run;
}

std::optional<RunRecord> record_of_result(const fs::path& folder) {
  std::error_code missing;
  const fs::path real = fs::canonical(folder, missing);
  const std::optional<EarlierRun> recorded = missing ? std::nullopt : read_record(real.parent_path());
  if (!recorded || !(own_result(real.parent_path(), recorded) == real || is_earlier_result(real))) return {};
  return recorded->record;
}

std::optional<fs::path> own_result(const fs::path& run, const std::optional<EarlierRun>& recorded) {
  if (!recorded || !recorded->result_step) return {};
  const fs::path result = run / result_name(recorded->record.parsed_config());
  return fs::is_directory(result) ? std::optional(result) : std::nullopt;
}

bool is_whole_result(const fs::path& folder) try {
  if (!is_taken(folder / "config.json") && !is_taken(folder / "adapter_config.json")) return false;
  WeightFiles::open_folder(folder);
  return true;
} catch (const InputError&) {
  return false;
}

std::vector<fs::path> exported_files(const fs::path& folder) {
  std::set<std::string_view> names{"config.json", "adapter_config.json",          "generation_config.json",
                                   "README.md",   "model.safetensors.index.json", own_base_folder};
  for (const std::string_view name : Tokenizer::file_names()) names.insert(name.substr(0, name.find('/')));
  std::vector<fs::path> files = entries_of(folder);
  std::erase_if(files, [&](const fs::path& file) {
    const std::string name = file.filename();
    const bool is_shard = name.starts_with("model") || name.starts_with("adapter_model");
    return !names.contains(name) && !(is_shard && name.ends_with(".safetensors"));
  });
  return files;
}

bool has_foreign_config(const fs::path& run) {
  const fs::path path = run / config_name;
  if (!is_taken(path)) return false;
  const std::optional<EarlierRun> recorded = read_record(run);
  return !recorded || !fs::is_regular_file(fs::symlink_status(path)) || read_text(path) != recorded->record.config;
}

bool has_foreign_profile(const fs::path& run) {
  return is_taken(run / profile_name) && !start_of(run / profile_name).starts_with("{\"traceEvents\":[\n");
}

bool has_foreign_reference(const fs::path& run) {
  return is_taken(run / reference_name) && !start_of(run / reference_name).starts_with(reference_opening);
}

std::vector<std::string> foreign_files(const fs::path& run) {
  const std::optional<EarlierRun> recorded = read_record(run);
  std::vector<std::string> foreign;
  const auto check = [&](const fs::path& name) {
    if (is_taken(run / name)) foreign.push_back(name);
  };
  if (!recorded) {
    check(record_name);
    if (const std::string lock = start_of(run / ".lock"); !lock.empty() && !lock.starts_with("process "))
      check(".lock");
  }
  // Checkpoints that were copied here are enough to resume from, with or without the run's other files.
  if (!recorded && read_history(run / checkpoints_name).empty()) {
    for (const char* name : {config_name, metrics_name, page_name}) check(name);
    for (const char* name : {checkpoints_name, report_folder_name, events_folder_name}) {
      if (!fs::is_directory(run / name) || !fs::is_empty(run / name)) check(name);
    }
  } else {
    if (!recorded && !is_own_metrics(run / metrics_name)) {
      check(metrics_name);
      for (const char* name : {samples_name, facts_name}) check(fs::path(report_folder_name) / name);
    }
    for (const fs::path& path : list_checkpoints(run / checkpoints_name)) {
      if (!is_own_checkpoint(path)) check(checkpoints_name / path.filename());
    }
  }
  for (const char* name : result_names) {
    if (own_result(run, recorded) != run / name) check(name);
  }
  return foreign;
}

std::vector<fs::path> own_files(const fs::path& run) {
  std::vector<fs::path> files;
  const auto add = [&](const fs::path& path, bool is_own = true) {
    if (is_own && is_taken(path)) files.push_back(path);
  };
  add(run / page_name, !is_foreign_page(run / page_name));
  add(run / profile_name, !has_foreign_profile(run));
  for (const fs::path& path : entries_of(run / events_folder_name)) add(path, EventFile::is_one(path));
  for (const char* name : {samples_name, facts_name}) add(run / report_folder_name / name);
  add(run / reference_name, !has_foreign_reference(run));
  add(run / metrics_name);
  for (const fs::path& path : entries_of(run)) add(path, is_earlier_result(path));
  for (const fs::path& path : entries_of(run / checkpoints_name)) add(path, is_own_checkpoint(path));
  const std::optional<EarlierRun> recorded = read_record(run);
  if (const std::optional<fs::path> result = own_result(run, recorded)) add(*result);
  add(run / ledger_name, is_own_ledger(run / ledger_name));
  add(run / config_name, !has_foreign_config(run));
  return files;
}

void remove_drafts(const fs::path& run) {
  const auto remove = [](const fs::path& folder, std::initializer_list<std::string_view> targets) {
    for (const fs::path& path : entries_of(folder)) {
      const std::string name = path.filename();
      const auto is_for = [&](std::string_view start) { return name.starts_with(format_text(".{}", start)); };
      std::error_code ignored;
      if (is_temporary(path) && std::ranges::any_of(targets, is_for)) fs::remove_all(path, ignored);
    }
  };
  // `trainer export` may be writing here too.
  remove(run, {"model.", "adapter.", record_name, config_name, page_name, ledger_name, profile_name, reference_name});
  for (const char* name : {"model", "adapter", report_folder_name, checkpoints_name}) remove(run / name, {""});
}

}  // namespace trainer
