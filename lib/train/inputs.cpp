#include "train/inputs.h"

#include <algorithm>

#include "base/log.h"
#include "data/tokenizer_source.h"

namespace trainer {
namespace {

bool has_tokenizer(const Repository& repository) {
  constexpr std::array names{"tokenizer.json", "vocab.json", "tokenizer.model"};
  return std::ranges::any_of(names, [&](const char* name) { return repository.find(name).has_value(); });
}

}  // namespace

ModelInputs open_model(const ModelConfig& config, Fetch fetch) {
  ModelInputs model{.config = config};
  if (config.path.empty()) {
    if (config.tokenizer || !config.shape.vocabulary) model.tokenizer = open_tokenizer(config);
    model.description = model.tokenizer
                            ? describe_new_model(config.shape, model.tokenizer->size(), model.tokenizer->eos())
                            : describe_new_model(config.shape, 0, {});
  } else {
    model.repository = Repository::open(config.path, config.revision);
    if (!model.repository->commit().empty()) model.config.revision = model.repository->commit();
    model.description = read_description(model.repository->get("config.json"));
    if (fetch == Fetch::everything) {
      if (config.tokenizer || has_tokenizer(*model.repository)) model.tokenizer = open_tokenizer(model.config);
      if (config.init == Init::pretrained) model.repository->fetch_weights();
    }
  }
  int64_t& vocabulary = model.description.architecture.vocabulary;
  model.stored_vocabulary = vocabulary;
  if (model.tokenizer && model.tokenizer->size() > vocabulary) {
    log::info("The vocabulary grows from {} to the tokenizer's {} tokens.", format_count(vocabulary),
              format_count(model.tokenizer->size()));
    vocabulary = model.tokenizer->size();
  }
  return model;
}

ParamSource initial_weights(const ModelInputs& model, std::span<const ParamSpec> parameters, uint64_t seed) {
  ParamSource fresh = random_source(seed);
  if (!model.repository || model.config.init == Init::random) return fresh;
  return [fresh, stored = model_source(model.repository->folder(), model.description.architecture, parameters,
                                       model.stored_vocabulary)](const ParamSpec& spec, Range elements, float* out) {
    (spec.adapter ? fresh : stored)(spec, elements, out);
  };
}

DataSets open_data(const DataConfig& config, ModelInputs& model, uint64_t seed, Splits splits) {
  const Architecture& architecture = model.description.architecture;
  const auto tokenizer = [&] {
    if (!model.tokenizer) model.tokenizer = open_tokenizer(model.config);
    return *model.tokenizer;
  };
  return open_data(config, {sequence_length(config, architecture.context), architecture.vocabulary, seed, tokenizer,
                            splits == Splits::validation});
}

void once_per_cache(const Ranks& ranks, const Ranks& on_host, const std::function<void()>& work) {
  const int turn = ranks.leads() ? 0 : on_host.leads() ? 1 : 2;
  for (int now = 0; now < 3; ++now) {
    ranks.together([&] {
      if (now == turn) work();
    });
  }
}

}  // namespace trainer
