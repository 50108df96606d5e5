#pragma once

#include <map>

#include "run/run.h"

namespace trainer {

/// The text of the file that data.chat names, as it was trained on. The file may be gone by the time of an export.
constexpr const char* chat_template_note = "chat_template";

/// Which experiment a run folder or a checkpoint belongs to, and how it was run.
struct RunRecord {
  std::string config;  ///< resolved, as YAML
  std::map<std::string, std::string> notes;

  /// Empty if there is no such note.
  std::string note(const std::string& key) const { return notes.contains(key) ? notes.at(key) : ""; }
  RunConfig parsed_config() const;
  /// Of the model that the run started from. Absent in the records of release 09bb4d2.
  std::optional<ModelIdentity> identity() const;
  /// A relative path of the config that leads nowhere from here, as it led from where the run was started. Any other
  /// text stays.
  std::string located(const std::string& path) const;
};

/// Of a run whose config was `requested` before it was resolved.
RunRecord record_of(const Run& run, const RunConfig& requested, const ModelIdentity& identity, int64_t steps);

/// Which parts of `model`, whose identity is `now`, are not as the recorded run had them. Collective.
std::vector<std::string> changed_parts(const RunRecord& record, const ModelInputs& model, const ModelIdentity& now,
                                       const Ranks& ranks);

/// `config` with what the recorded run chose, such as its batch size and hub commit, where it leaves that open.
RunConfig with_recorded_experiment(RunConfig config, const RunRecord& record);

/// `config` with the recorded layout if it asks for the same as then, on as many ranks: another would round otherwise.
RunConfig with_recorded_layout(RunConfig config, const RunRecord& record, int ranks);

/// Copies the settings that decide only speed, memory and rounding.
void copy_layout(RunConfig& to, const RunConfig& from);

/// Why a config is another experiment, as far as can be told before its model and data are opened.
std::vector<std::string> evident_differences(const RunRecord& recorded, const RunConfig& requested);

/// Why `current` is another experiment, by its settings or else by the content of its model and data. Collective.
std::vector<std::string> record_differences(const RunRecord& recorded, const RunRecord& current, const Run& run);

/// Whether the run's data.validation is a fraction of data that the recorded one trained on, and not the part that
/// it held out. If its files cannot be found, they may have been the same.
bool validates_on_trained_data(const Run& run, const RunRecord& record);

}  // namespace trainer
