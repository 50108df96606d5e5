#pragma once

#include "output/best.h"

namespace trainer {

/// The note of a CheckpointInfo that states a private run's guarantee, as a paragraph of Markdown for the model card.
constexpr const char* privacy_statement_note = "privacy_statement";

/// What an export is made from.
struct ExportedModel {
  const ModelInputs& model;
  const ModelIdentity& identity;  ///< of `model`, with the storage that training gave it
  const RunConfig& config;
  std::span<const ParamSpec> parameters;
  const ParamSource& weights;
  const CheckpointInfo* origin = nullptr;  ///< the run that made the weights, if that is known
  std::string earlier_card;                ///< else the README.md that came with them, if any
};

/// Writes a folder that Transformers loads, with any adapters merged in. It appears whole or not at all. Weights
/// that are not finite, and files of `model` that have been overwritten, are an Error.
void write_model(const fs::path& folder, const ExportedModel& exported, DType type);

/// The same for PEFT.
void write_adapter(const fs::path& folder, const ExportedModel& exported, DType type, bool for_peft_0_18 = false);

/// Writes the run's model, or its adapter, with the chosen weights; frozen tensors come from `initial`, unchanged.
/// Collective.
void export_result(const Run& run, Engine& engine, const fs::path& folder, const ParamSource& initial,
                   const ModelIdentity& identity, const ChosenWeights& chosen);

}  // namespace trainer
