#pragma once

#include "checkpoint/manifest.h"
#include "train/session.h"

namespace trainer {

/// The folder of `output` that a finished run's weights go to.
inline std::string result_name(const RunConfig& config) { return config.lora ? "adapter" : "model"; }

/// The note of a CheckpointInfo that states a private run's guarantee, as a paragraph of Markdown for the model card.
constexpr const char* privacy_statement_note = "privacy_statement";

/// What an export is made from.
struct ExportedModel {
  const ModelInputs& model;
  const RunConfig& config;
  std::span<const ParamSpec> parameters;
  const ParamSource& weights;
  const CheckpointInfo* origin = nullptr;  ///< the run that made the weights, if that is known
  std::string earlier_card;                ///< else the README.md that came with them, if any
};

/// Writes a folder that Transformers loads, with any adapters merged in. It appears whole or not at all.
void write_model(const fs::path& folder, const ExportedModel& exported, DType type);

/// The same for PEFT.
void write_adapter(const fs::path& folder, const ExportedModel& exported, DType type);

/// Writes the session's model, or its adapter, as it is now; frozen tensors come from `initial`, unchanged. Collective.
void export_result(Session& session, const fs::path& folder, const ParamSource& initial, const CheckpointInfo& reached);

}  // namespace trainer
