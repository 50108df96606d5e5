#pragma once

#include "report/summary.h"
#include "run/record.h"

/// Which files of an output folder the trainer wrote. It replaces, moves and removes no others.
namespace trainer {

constexpr const char* record_name = "run.json";
constexpr const char* config_name = "config.yaml";
constexpr const char* metrics_name = "metrics.jsonl";
constexpr const char* ledger_name = "privacy.json";
constexpr const char* profile_name = "profile.json";
constexpr const char* reference_name = "reference-scores.bin";
constexpr const char* checkpoints_name = "checkpoints";

/// What the file of DPO's reference scores begins with.
constexpr const char* reference_opening = "trainer reference scores 1 ";

/// The folder of `output` that a finished run's weights go to.
inline std::string result_name(const RunConfig& config) { return config.lora ? "adapter" : "model"; }

/// Notes of a finished run's record: the step whose weights the result has, and their validation loss.
constexpr const char* weights_step_note = "weights_step";
constexpr const char* result_loss_note = "result_loss";

/// What run.json holds.
struct EarlierRun {
  RunRecord record;
  std::optional<int64_t> result_step;  ///< at which the run finished

  /// Of a finished run. With train.result: best, it may lie before `result_step`.
  int64_t step_of_weights() const;
  std::string to_json() const;
  /// Empty if the trainer did not write the text.
  static std::optional<EarlierRun> from_json(const std::string& text);
};

std::optional<EarlierRun> read_record(const fs::path& run);

/// What a report shows of the run in the folder `name`. One that has not started is an InputError.
RunSummary read_summary(const std::string& name);

/// The record of the run whose result, or earlier result, `folder` is.
std::optional<RunRecord> record_of_result(const fs::path& folder);

/// The folder that `recorded` gave its result, if it is there, whole or not.
std::optional<fs::path> own_result(const fs::path& run, const std::optional<EarlierRun>& recorded);

/// Whether a model's or an adapter's folder has its config and all of its tensors.
bool is_whole_result(const fs::path& folder);

/// What an export would have written of the folder's entries.
std::vector<fs::path> exported_files(const fs::path& folder);

/// Whether there is a config.yaml, a profile.json or a file of reference scores that the trainer did not write or that
/// has been edited.
bool has_foreign_config(const fs::path& run);
bool has_foreign_profile(const fs::path& run);
bool has_foreign_reference(const fs::path& run);

/// The names under which a run would write, and finds something else.
std::vector<std::string> foreign_files(const fs::path& run);

/// All that runs wrote in the folder but run.json, in the order in which it is best moved: the entries of `run`, and of
/// its folders for checkpoints and reports. A result or a checkpoint is one entry.
std::vector<fs::path> own_files(const fs::path& run);

/// Removes what killed jobs left half written.
void remove_drafts(const fs::path& run);

}  // namespace trainer
