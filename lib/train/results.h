#pragma once

#include "train/session.h"

namespace trainer {

/// The folder of `output` that a finished run's weights go to.
inline std::string result_name(const RunConfig& config) { return config.lora ? "adapter" : "model"; }

/// What an export needs beside the weights.
struct ExportedModel {
  const ModelInputs& model;
  std::span<const ParamSpec> parameters;
  DType type;
  double dropout;
};

/// Writes a folder that Transformers loads. It appears whole or not at all.
void write_model(const fs::path& folder, const ExportedModel& exported, const ParamSource& weights);

/// Writes the session's model as it is now; frozen tensors come from `initial`, unchanged. Collective.
void export_result(Session& session, const fs::path& folder, const ParamSource& initial);

}  // namespace trainer
