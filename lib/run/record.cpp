#include "run/record.h"

#include <set>

#include "chat/template_source.h"
#include "config/describe.h"
#include "config/load.h"
#include "inputs/identifying.h"
#include "readers/sources.h"
#include "weights/checked_file.h"

namespace trainer {
namespace {

auto layout_settings(const RunConfig& config) {
  RunConfig bare{.device = config.device};
  if (config.privacy) bare.privacy.emplace();
  copy_layout(bare, config);
  return flatten(bare);
}

RunConfig requested_config(const RunRecord& record) {
  return parse_config(record.note("requested_config"), "the config that the run was started with");
}

auto lora_settings(const RunConfig& config) { return flatten({.lora = config.lora}); }

/// The same for a file and its copies. Relative paths are the recorded run's, if there is one.
std::set<std::string> marks_of_files(std::vector<std::string> entries, const RunRecord& record = {}) {
  for (std::string& entry : entries) {
    if (!entry.starts_with("hf://")) entry = record.note("directory") / expand_home(entry);
  }
  std::set<std::string> marks;
  for (const fs::path& path : find_data_files("data.train", entries, Network::cache_only)) {
    std::string start(size_t{1} << 16, '\0');
    start.resize(File(path, File::Mode::read).read_some(0, start.data(), std::ssize(start)));
    marks.insert(checksum(start));
  }
  return marks;
}

}  // namespace

RunConfig RunRecord::parsed_config() const { return parse_config(config, "the config that the run recorded"); }

std::optional<ModelIdentity> RunRecord::identity() const {
  if (!notes.contains(ModelIdentity::key)) return {};
  return ModelIdentity::from_json(notes.at(ModelIdentity::key), "the run's record");
}

std::string RunRecord::located(const std::string& path) const {
  const fs::path there = fs::path(note("directory")) / path;
  std::error_code missing;
  const bool leads_there = !path.empty() && !fs::exists(path, missing) && fs::exists(there, missing);
  return leads_there ? there.string() : path;
}

std::vector<std::string> changed_parts(const RunRecord& record, const ModelInputs& model, const ModelIdentity& now,
                                       const Ranks& ranks) {
  if (const std::optional<ModelIdentity> then = record.identity()) return changed_parts(*then, now);
  if (checksum_of_files(model, ranks) == record.note("model")) return {};
  return {"config.json or weights"};
}

RunRecord record_of(const Run& run, const RunConfig& requested, const ModelIdentity& identity, int64_t steps) {
  const Dataset& train = *run.data.train;
  RunRecord record{to_yaml(run.config),
                   {{ModelIdentity::key, identity.to_json()},
                    {"directory", fs::current_path()},
                    {"data.train", train.is_private() ? format_text("{} records", train.size()) : train.fingerprint()},
                    {"data.validation", run.data.validation ? run.data.validation->fingerprint() : ""},
                    {"steps", std::to_string(steps)},
                    {"ranks", std::to_string(run.ranks.size())},
                    {"optimizer.lr", requested.given.contains("optimizer.lr") ? "given" : "default"},
                    {"requested_config", to_yaml(requested)}}};
  if (const auto named = named_template(run.config.data); named && !uses_roles(run.config.data)) {
    record.notes[chat_template_note] = named->text;
  }
  return record;
}

RunConfig with_recorded_experiment(RunConfig config, const RunRecord& record) {
  const RunConfig recorded = record.parsed_config();
  adopt_data(config.data, recorded.data);
  const RunConfig requested = requested_config(record);
  if (!config.train.batch_size) config.train.batch_size = recorded.train.batch_size;
  if (!config.train.precision) config.train.precision = recorded.train.precision;
  if (config.privacy && recorded.privacy && !config.privacy->noise_multiplier) {
    config.privacy->noise_multiplier = recorded.privacy->noise_multiplier;
  }
  if (config.model.path == recorded.model.path && config.model.revision == requested.model.revision) {
    config.model.revision = recorded.model.revision;
  }
  if (!config.model.path.empty()) config.model.shape.tied = record.identity().value_or(ModelIdentity{}).tied;
  if (!config.data.sequence_length && !requested.data.sequence_length) {
    config.data.sequence_length = recorded.data.sequence_length;
  }
  // Release 0.2.0 had another default, and did not note whether the rate was given.
  const bool had_default = record.note("optimizer.lr").empty() ? recorded.optimizer.lr == OptimizerConfig::full_lr
                                                               : record.note("optimizer.lr") == "default";
  if (had_default && !config.given.contains("optimizer.lr")) config.optimizer.lr = recorded.optimizer.lr;
  // The run began by adding the markers of its chat template.
  if (config.model.add_tokens == requested.model.add_tokens) config.model.add_tokens = recorded.model.add_tokens;
  // An adapter that the run started from has filled these in.
  if (recorded.lora && lora_settings(config) == lora_settings(requested)) {
    const BaseStorage base = config.given.contains("lora.base") ? config.lora->base : recorded.lora->base;
    config.lora = recorded.lora;
    config.lora->base = base;
    config.given.insert("lora.base");
  }
  if (config.lora && recorded.lora && !config.lora->tokens) config.lora->tokens = recorded.lora->tokens;
  return config;
}

void copy_layout(RunConfig& to, const RunConfig& from) {
  const double timeout = to.parallel.timeout;
  to.parallel = from.parallel;
  to.parallel.timeout = timeout;
  to.memory = from.memory;
  to.cuda.attention = from.cuda.attention;
  to.train.micro_batch_size = from.train.micro_batch_size;
  if (to.privacy && from.privacy) to.privacy->method = from.privacy->method;
}

RunConfig with_recorded_layout(RunConfig config, const RunRecord& record, int ranks) {
  if (record.note("ranks") == std::to_string(ranks) &&
      layout_settings(requested_config(record)) == layout_settings(config)) {
    copy_layout(config, record.parsed_config());
  }
  return config;
}

std::vector<std::string> evident_differences(const RunRecord& recorded, const RunConfig& requested) {
  std::vector<std::string> lines = experiment_differences(recorded.parsed_config(), requested);
  // What is asked for as it was then will be filled in as it was then, by an adapter for one.
  auto then = flatten(requested_config(recorded));
  auto now = flatten(requested);
  std::erase_if(lines, [&](const std::string& line) {
    const std::string key = line.substr(0, line.find(' '));
    return then[key] == now[key];
  });
  return lines;
}

std::vector<std::string> record_differences(const RunRecord& recorded, const RunRecord& current, const Run& run) {
  std::vector<std::string> lines = experiment_differences(recorded.parsed_config(), current.parsed_config());
  if (!lines.empty()) return lines;
  for (const std::string& part : changed_parts(recorded, run.model, *current.identity(), run.ranks)) {
    lines.push_back(format_text("the model's {} {} changed", part == "config.json" ? "shape or config.json" : part,
                                part.ends_with('s') ? "have" : "has"));
  }
  for (const char* key : {"data.train", "data.validation"}) {
    if (recorded.note(key) != current.note(key)) lines.push_back(format_text("the tokens of {} have changed", key));
  }
  return lines;
}

bool validates_on_trained_data(const Run& run, const RunRecord& record) try {
  const DataConfig& data = run.config.data;
  if (data.validation_fraction == 0 || run.data.validation->fingerprint() == record.note("data.validation")) {
    return false;
  }
  const std::set<std::string> trained = marks_of_files(record.parsed_config().data.train, record);
  return std::ranges::any_of(marks_of_files(data.train),
                             [&](const std::string& mark) { return trained.contains(mark); });
} catch (const InputError&) {
  return true;
}

}  // namespace trainer
