#pragma once

#include "checkpoint/checkpoint.h"
#include "run/record.h"

/// Commands on weights that exist already: a model, an adapter, a checkpoint, or a run's latest.
namespace trainer {

/// Which weights a command works on.
struct Subject {
  std::string kind = "model";          ///< model, adapter or checkpoint
  std::string name;                    ///< a folder or a hub id
  uint64_t seed = 0;                   ///< of whatever no file holds
  std::optional<Precision> precision;  ///< of a checkpoint's run
  std::optional<Checkpoint> checkpoint;
  std::optional<RunRecord> run;  ///< of a checkpoint, or of a result that lies in its run's folder
};

/// Makes the model, LoRA and freezing of `config` those of `name`: a hub id, or the folder of a model, an adapter, a
/// checkpoint or a run. A run stands for its result, else its newest checkpoint. The config's tokenizer stays, and so
/// does a lora.base that it gives.
Subject select_subject(RunConfig& config, const std::string& name);

/// Obeys --lora-base, if that was given, after `select_subject`.
void choose_base(RunConfig& config, const Subject& subject, std::optional<BaseStorage> base);

/// Opens the model of `config` in full, with the end tokens that the subject was taught.
ModelInputs open_subject(const RunConfig& config, const Subject& subject);

/// Collective. A checkpoint or an adapter whose base is no longer the one that it was trained on is an InputError.
ParamSource weights_of(const Subject& subject, const ModelInputs& model, std::span<const ParamSpec> parameters,
                       const Ranks& ranks);

struct Score {
  Subject subject;
  Evaluation evaluation;
};

/// Evaluates `name` on data.validation; by default the run's result or newest checkpoint, else model.path. A fraction
/// of the data that the weights were trained on is a SettingError. Collective.
Score score(Worker& worker, const RunConfig& requested, const std::optional<std::string>& name);

struct ExportRequest {
  std::string from;
  fs::path to;
  bool merge = false;
  std::optional<BaseStorage> base;    ///< to merge into; by default as in training
  std::optional<bool> for_peft_0_18;  ///< which shapes the experts' adapters otherwise
  std::optional<DType> type;          ///< by default fp32 for an adapter; for a model the run's, or that of its files
};

/// Needs no device, and memory for one tensor. A destination that holds anything is an InputError.
void export_subject(const ExportRequest& request);

}  // namespace trainer
