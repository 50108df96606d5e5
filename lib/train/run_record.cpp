#include "train/run_record.h"

#include <set>

#include "checkpoint/checked_file.h"
#include "config/describe.h"
#include "config/load.h"

namespace trainer {
namespace {

void copy_layout(RunConfig& to, const RunConfig& from) {
  const double timeout = to.parallel.timeout;
  to.parallel = from.parallel;
  to.parallel.timeout = timeout;
  to.memory = from.memory;
  to.cuda.attention = from.cuda.attention;
  to.train.micro_batch_size = from.train.micro_batch_size;
}

auto layout_settings(const RunConfig& config) {
  RunConfig bare{.device = config.device};
  copy_layout(bare, config);
  return flatten(bare);
}

RunConfig requested_config(const RunRecord& record) {
  return parse_config(record.note("requested_config"), "the config that the run was started with");
}

/// The sum of the checksums of this rank's share of the weight files' blocks.
uint64_t sum_weight_blocks(const fs::path& folder, const Ranks& ranks) {
  const WeightFiles weights = WeightFiles::open_folder(folder);
  std::set<fs::path> paths;
  for (const std::string& name : weights.names()) paths.insert(weights.find(name)->file);
  uint64_t sum = 0;
  std::string block(Checksums::block_bytes, '\0');
  for (const fs::path& path : paths) {
    const File file(path, File::Mode::read);
    const Range mine = even_part(ceil_div(file.size(), std::ssize(block)), ranks.size(), ranks.rank());
    for (int64_t i = mine.begin; i < mine.end; ++i) {
      const size_t bytes = file.read_some(i * std::ssize(block), block.data(), std::ssize(block));
      sum += std::stoull(checksum({block.data(), bytes}), nullptr, 16) * (2 * i + 1);
    }
  }
  return sum;
}

}  // namespace

RunConfig RunRecord::parsed_config() const { return parse_config(config, "the config that the run recorded"); }

std::string model_fingerprint(const ModelInputs& model, const Ranks& ranks) {
  uint64_t mine = 0;
  ranks.together([&] {
    const bool is_local = model.repository && model.repository->commit().empty();
    if (is_local && model.config.init == Init::pretrained) mine = sum_weight_blocks(model.repository->folder(), ranks);
  });
  uint64_t sum = 0;
  for (const std::string& share : ranks.gather(std::to_string(mine))) sum += std::stoull(share);
  return checksum(model.description.config_json + std::to_string(sum));
}

RunRecord record_of(const Session& session, const RunConfig& requested, int64_t steps) {
  const Dataset& train = *session.data.train;
  return {to_yaml(session.config),
          {{"model", model_fingerprint(session.model, session.ranks)},
           {"data.train", train.is_private() ? std::format("{} records", train.size()) : train.fingerprint()},
           {"data.validation", session.data.validation ? session.data.validation->fingerprint() : ""},
           {"steps", std::to_string(steps)},
           {"ranks", std::to_string(session.ranks.size())},
           {"requested_config", to_yaml(requested)}}};
}

void adopt_experiment(RunConfig& config, const RunRecord& record) {
  const RunConfig recorded = record.parsed_config();
  adopt_data(config.data, recorded.data);
  if (!config.train.batch_size) config.train.batch_size = recorded.train.batch_size;
  if (!config.train.precision) config.train.precision = recorded.train.precision;
  if (config.privacy && recorded.privacy && !config.privacy->noise_multiplier) {
    config.privacy->noise_multiplier = recorded.privacy->noise_multiplier;
  }
  if (config.model.path == recorded.model.path && config.model.revision == requested_config(record).model.revision) {
    config.model.revision = recorded.model.revision;
  }
}

void adopt_layout(RunConfig& config, const RunRecord& record, int ranks) {
  if (record.note("ranks") == std::to_string(ranks) &&
      layout_settings(requested_config(record)) == layout_settings(config)) {
    copy_layout(config, record.parsed_config());
  }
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

std::vector<std::string> record_differences(const RunRecord& recorded, const RunRecord& current) {
  std::vector<std::string> lines = experiment_differences(recorded.parsed_config(), current.parsed_config());
  if (!lines.empty()) return lines;
  for (const auto& [key, line] : {std::pair{"model", "the model's shape, config.json or weights have changed"},
                                  std::pair{"data.train", "the tokens of data.train have changed"},
                                  std::pair{"data.validation", "the tokens of data.validation have changed"}}) {
    if (recorded.note(key) != current.note(key)) lines.emplace_back(line);
  }
  return lines;
}

}  // namespace trainer
