#pragma once

#include <map>
#include <optional>

#include "checkpoint/staging.h"
#include "weights/checked_file.h"

/// The names and the small files of a checkpoint, as docs/checkpoints.md describes them.
namespace trainer {

/// All that a checkpoint holds beside its tensors.
struct CheckpointInfo {
  int64_t step = 0;     ///< how many were taken, which is also the position in the data
  op::StepState state;  ///< only what is carried from step to step is kept
  int64_t skipped_steps = 0;
  std::optional<double> validation_loss;
  std::string config;                        ///< resolved, as YAML
  std::map<std::string, std::string> notes;  ///< what else the run records of itself
};

struct Manifest {
  static constexpr const char* file_name = "checkpoint.json";
  static constexpr const char* config_name = "config.yaml";

  CheckpointInfo info;
  std::vector<CheckedFile> parts;  ///< by the rank that wrote each
};

/// Writes and syncs all of `folder` but the parts, whose checksums these are.
void write_manifest(const fs::path& folder, const CheckpointInfo& info, std::span<const Checksums> parts);

/// Verifies all but the parts. A format that this program does not know is an InputError, but no DamageError.
Manifest read_manifest(const fs::path& folder);

std::string part_name(int rank);

/// The master, and then as many moments as the optimizer keeps.
inline constexpr std::array saved_fields{Field::master, Field::first_moment, Field::second_moment};

/// "master/lm_head.weight". A part's tensor has this name, then '@' and the first element that it holds.
std::string saved_name(Field field, const ParamSpec& spec);

}  // namespace trainer
