#pragma once

#include "checkpoint/sources.h"
#include "comm/ranks.h"
#include "data/dataset.h"
#include "hub/repository.h"
#include "model/description.h"

namespace trainer {

/// A model's description and tokenizer, and where its weights are.
struct ModelInputs {
  ModelConfig config;            ///< with the hub's commit as its revision
  ModelDescription description;  ///< with a vocabulary that has grown to the tokenizer's, if need be
  int64_t stored_vocabulary = 0;
  std::optional<Tokenizer> tokenizer;  ///< absent if none is named and the model has none
  std::optional<Repository> repository;
};

enum class Fetch { description, everything };

/// Downloads what the cache lacks.
ModelInputs open_model(const ModelConfig& config, Fetch fetch);

/// The weights that a run starts from. Adapters are fresh.
ParamSource initial_weights(const ModelInputs& model, std::span<const ParamSpec> parameters, uint64_t seed);

enum class Splits { both, validation };

/// Builds the token cache if need be. A new model that was given no tokenizer gets the byte tokenizer if a row has
/// text.
DataSets open_data(const DataConfig& config, ModelInputs& model, uint64_t seed, Splits splits);

/// Runs `work` on the leader, then on the other hosts' first ranks, then on the rest, so that whatever it downloads or
/// builds is made once for each cache. If it throws anywhere, it throws everywhere.
void once_per_cache(const Ranks& ranks, const Ranks& on_host, const std::function<void()>& work);

}  // namespace trainer
