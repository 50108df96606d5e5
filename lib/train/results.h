#pragma once

#include "train/session.h"

namespace trainer {

/// The folder of `output` that a finished run's weights go to.
inline std::string result_name(const RunConfig& config) { return config.lora ? "adapter" : "model"; }

/// What an export is made from.
struct ExportedModel {
  const ModelInputs& model;
  const RunConfig& config;
  std::span<const ParamSpec> parameters;
  const ParamSource& weights;
};

/// Writes a folder that Transformers loads, with any adapters merged in. It appears whole or not at all.
void write_model(const fs::path& folder, const ExportedModel& exported, DType type);

/// The same for PEFT.
void write_adapter(const fs::path& folder, const ExportedModel& exported, DType type);

/// Writes the session's model, or its adapter, as it is now; frozen tensors come from `initial`, unchanged. Collective.
void export_result(Session& session, const fs::path& folder, const ParamSource& initial);

}  // namespace trainer
