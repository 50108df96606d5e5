#pragma once

#include <map>

#include "train/session.h"

namespace trainer {

/// Which experiment a run folder or a checkpoint belongs to, and how it was run.
struct RunRecord {
  std::string config;  ///< resolved, as YAML
  std::map<std::string, std::string> notes;

  /// Empty if there is no such note.
  std::string note(const std::string& key) const { return notes.contains(key) ? notes.at(key) : ""; }
  RunConfig parsed_config() const;
};

/// Of a prepared session, whose config was `requested` before anything was filled in. Collective.
RunRecord record_of(const Session& session, const RunConfig& requested, int64_t steps);

/// Of the model's config.json and weights. It reads all the weights of a local folder, shared among the ranks.
/// Collective. A record has it as the note "model".
std::string model_fingerprint(const ModelInputs& model, const Ranks& ranks);

/// Gives `config` the recorded batch size, precision, noise multiplier and hub commit, where it leaves them open.
void adopt_experiment(RunConfig& config, const RunRecord& record);

/// Gives `config` the recorded layout if it asks for the same as then, on as many ranks: another would round otherwise.
void adopt_layout(RunConfig& config, const RunRecord& record, int ranks);

/// Why a config is another experiment, as far as can be told before its model and data are opened.
std::vector<std::string> evident_differences(const RunRecord& recorded, const RunConfig& requested);

/// Why `current` is another experiment, by its settings or else by the content of its model and data.
std::vector<std::string> record_differences(const RunRecord& recorded, const RunRecord& current);

}  // namespace trainer
