#pragma once

#include "checkpoint/checkpoint.h"
#include "train/session.h"

/// Commands on weights that exist already: a model, an adapter, a checkpoint, or a run's latest.
namespace trainer {

/// Which weights a command works on.
struct Subject {
  std::string kind = "model";          ///< model, adapter or checkpoint
  std::string name;                    ///< a folder or a hub id
  uint64_t seed = 0;                   ///< of whatever no file holds
  std::optional<Precision> precision;  ///< of a checkpoint's run
  std::optional<Checkpoint> checkpoint;
};

/// Makes the model, LoRA and freezing of `config` those of `name`: a hub id, or the folder of a model, an adapter, a
/// checkpoint or a run. A run stands for its result, else its newest checkpoint. The config's tokenizer stays, and so
/// does its lora.base for an adapter.
Subject select_subject(RunConfig& config, const std::string& name);

/// Collective. A checkpoint whose base is no longer the one that it was trained on is an InputError.
ParamSource weights_of(const Subject& subject, const ModelInputs& model, std::span<const ParamSpec> parameters,
                       const Ranks& ranks);

struct Score {
  Subject subject;
  Session::Evaluation evaluation;
};

/// Evaluates `name` on data.validation; by default the run's result if it has one, else model.path. Collective.
Score score(Session& session, const std::optional<std::string>& name);

struct ExportRequest {
  std::string from;
  fs::path to;
  bool merge = false;
  std::optional<DType> type;  ///< by default fp32 for an adapter; for a model the run's, or that of its files
};

/// Needs no device, and memory for one tensor. A destination that holds anything is an InputError.
void export_subject(const ExportRequest& request);

}  // namespace trainer
