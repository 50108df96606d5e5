#pragma once

#include "checkpoint/adapters.h"
#include "comm/ranks.h"
#include "config/run_config.h"
#include "data/dataset.h"
#include "hub/repository.h"
#include "model/description.h"

namespace trainer {

/// Where an adapter keeps a base that exists nowhere else, since it was made from a seed.
constexpr const char* own_base_folder = "base";

/// A model's description and tokenizer, and where its weights are.
struct ModelInputs {
  ModelConfig config;                  ///< with the hub's commit as its revision
  ModelDescription description;        ///< with a vocabulary that has grown to the tokenizer's, if need be
  Architecture stored;                 ///< as the files of `repository` have it
  std::optional<Tokenizer> tokenizer;  ///< absent if none is named and the model has none
  std::optional<Repository> repository;
  std::optional<StoredAdapter> adapter;  ///< if model.path names one; `repository` is then its base
  std::optional<fs::path> generation_config;
  Network network = Network::allowed;

  bool is_random() const { return !repository || config.init == Init::random; }
};

/// Each includes those before it.
enum class Fetch { description, tokenizer, everything };

/// Downloads what the cache lacks.
ModelInputs open_model(const ModelConfig& config, Fetch fetch, Network network = Network::allowed);

/// If the model is an adapter, writes its shape into `config.lora`, and what else it trains into train.unfreeze.
void adopt_adapter(RunConfig& config, const ModelInputs& model);

/// Warns of what a run is unlikely to be meant to do.
void remark_on_tuning(const ModelInputs& model, std::span<const ParamSpec> parameters);

/// The weights that a run starts from. Adapters are fresh, unless the model is one.
ParamSource initial_weights(const ModelInputs& model, std::span<const ParamSpec> parameters, uint64_t seed);

enum class Splits { both, validation };

/// Builds the token cache if need be. A new model that was given no tokenizer gets the byte tokenizer if a row has
/// text.
DataSets open_data(const RunConfig& config, ModelInputs& model, Splits splits);

/// Whether `path` is `folder` or below it. Neither need exist.
bool lies_in(const fs::path& path, const fs::path& folder);

/// Downloads, tokenizes and checks all that a run reads, with no device and no other rank.
void prepare_inputs(RunConfig config);

/// Runs `work` on the leader, then on the other hosts' first ranks, then on the rest, so that whatever it downloads or
/// builds is made once for each cache. If it throws anywhere, it throws everywhere.
void once_per_cache(const Ranks& ranks, const Ranks& on_host, const std::function<void()>& work);

}  // namespace trainer
