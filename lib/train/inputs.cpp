#include "train/inputs.h"

#include <fnmatch.h>

#include <algorithm>

#include "base/log.h"
#include "data/tokenizer_source.h"
#include "model/decoder.h"
#include "train/privacy_rules.h"

namespace trainer {
namespace {

bool has_tokenizer(const Repository& repository) {
  constexpr std::array names{"tokenizer.json", "vocab.json", "tokenizer.model"};
  return std::ranges::any_of(names, [&](const char* name) { return repository.find(name).has_value(); });
}

Repository open_base(const Repository& adapter, const AdapterConfig& config, Network network) {
  const fs::path own = adapter.folder() / own_base_folder;
  if (fs::exists(own / "config.json")) return Repository::open(own);
  try {
    Repository base = Repository::open(config.base_model, config.revision.empty() ? "main" : config.revision,
                                       Repository::Kind::model, network);
    base.get("config.json");
    return base;
  } catch (const InputError& error) {
    throw InputError(
        "{} is an adapter whose base cannot be used: {}. base_model_name_or_path in its "
        "adapter_config.json must be the base's folder or hub id",
        adapter.name(), error.what());
  }
}

void open_adapter(ModelInputs& model, const Repository& adapter, const AdapterConfig& config) {
  if (model.config.init == Init::random) {
    throw SettingError("model.init", "is random, but {} is an adapter; name its base in model.path", adapter.name());
  }
  std::optional<fs::path> weights = adapter.find("adapter_model.safetensors");
  if (!weights) weights = adapter.find("adapter_model.bin");
  if (!weights) weights = adapter.get("adapter_model.safetensors");
  model.adapter.emplace(config, *weights, model.stored);
  model.description.architecture = model.adapter->architecture();
}

void open_repository(ModelInputs& model, Fetch fetch) {
  ModelConfig& config = model.config;
  const Repository named = Repository::open(config.path, config.revision, Repository::Kind::model, model.network);
  if (!named.commit().empty()) config.revision = named.commit();
  std::optional<AdapterConfig> adapter;
  if (const auto file = named.find("adapter_config.json")) adapter = read_adapter_config(*file);
  const Repository& base = model.repository.emplace(adapter ? open_base(named, *adapter, model.network) : named);
  model.description = read_description(base.get("config.json"));
  model.stored = model.description.architecture;
  if (adapter) open_adapter(model, named, *adapter);
  if (fetch == Fetch::description) return;

  if (config.tokenizer || has_tokenizer(named)) {
    model.tokenizer = open_tokenizer(config, model.network);
  } else if (adapter && has_tokenizer(base)) {
    model.tokenizer = open_tokenizer(base.name(), base.commit(), model.network);
  }
  if (fetch == Fetch::tokenizer) return;

  model.generation_config = base.find("generation_config.json");
  if (config.init == Init::pretrained) base.fetch_weights();
}

}  // namespace

ModelInputs open_model(const ModelConfig& config, Fetch fetch, Network network) {
  ModelInputs model{.config = config, .network = network};
  if (config.path.empty()) {
    if (config.tokenizer || !config.shape.vocabulary) model.tokenizer = open_tokenizer(config, network);
    model.description = model.tokenizer
                            ? describe_new_model(config.shape, model.tokenizer->size(), model.tokenizer->eos())
                            : describe_new_model(config.shape, 0, {});
    model.stored = model.description.architecture;
  } else {
    open_repository(model, fetch);
  }
  int64_t& vocabulary = model.description.architecture.vocabulary;
  if (model.tokenizer && model.tokenizer->size() > vocabulary) {
    log::info("The vocabulary grows from {} to the tokenizer's {} tokens.", format_count(vocabulary),
              format_count(model.tokenizer->size()));
    vocabulary = model.tokenizer->size();
  }
  return model;
}

void adopt_adapter(RunConfig& config, const ModelInputs& model) {
  if (!model.adapter) return;
  const LoraConfig& stored = model.adapter->config().lora;
  if (!config.lora) config.lora = stored;
  const auto adopt = [&](const char* key, auto member) {
    auto& given = (*config.lora).*member;
    if (given != stored.*member && given != LoraConfig{}.*member) {
      throw SettingError(key,
                         "differs from that of the adapter {} (rank {}, alpha {}, targets {}); remove the key, or "
                         "merge the adapter with `trainer export --merge` and start a new one",
                         config.model.path, stored.rank, stored.alpha, list_of(stored.targets, "and"));
    }
    given = stored.*member;
  };
  std::ranges::sort(config.lora->targets);
  adopt("lora.rank", &LoraConfig::rank);
  adopt("lora.alpha", &LoraConfig::alpha);
  adopt("lora.targets", &LoraConfig::targets);

  TrainConfig& train = config.train;
  for (const std::string& tensor : model.adapter->trained_tensors()) {
    const auto matches = [&](const std::string& glob) { return fnmatch(glob.c_str(), tensor.c_str(), 0) == 0; };
    if (std::ranges::none_of(train.freeze, matches) && std::ranges::none_of(train.unfreeze, matches)) {
      train.unfreeze.push_back(tensor);
    }
  }
}

void remark_on_tuning(const ModelInputs& model, std::span<const ParamSpec> parameters) {
  if (model.is_random() && std::ranges::any_of(parameters, &ParamSpec::adapter)) {
    log::warning(
        "LoRA adapts a base with random weights here. The adapter fits no other, so that base will be saved "
        "in its folder.");
  }
  const int64_t known = (model.adapter ? model.adapter->architecture() : model.stored).vocabulary;
  if (model.description.architecture.vocabulary <= known) return;
  std::vector<std::string> frozen;
  for (const ParamSpec& spec : parameters) {
    if (spec.per_token && !spec.tuned) frozen.push_back(spec.tensor);
  }
  if (frozen.empty()) return;
  log::warning("The new tokens will all stay alike in {}; list that in train.unfreeze for the model to learn them.",
               list_of(frozen, "and"));
}

ParamSource initial_weights(const ModelInputs& model, std::span<const ParamSpec> parameters, uint64_t seed) {
  ParamSource fresh = random_source(seed);
  if (model.is_random()) return fresh;
  const ParamSource stored = model_source(model.repository->folder(), model.stored, parameters);
  if (model.adapter) return model.adapter->over(stored, parameters);
  return [fresh, stored](const ParamSpec& spec, Range elements, float* out) {
    (spec.adapter ? fresh : stored)(spec, elements, out);
  };
}

DataSets open_data(const RunConfig& config, ModelInputs& model, Splits splits) {
  const Architecture& architecture = model.description.architecture;
  const auto tokenizer = [&] {
    if (!model.tokenizer) model.tokenizer = open_tokenizer(model.config, model.network);
    return *model.tokenizer;
  };
  return open_data(config.data,
                   {sequence_length(config.data, architecture.context), architecture.vocabulary, config.train.seed,
                    tokenizer, splits == Splits::validation, model.network, config.privacy.has_value(), config.output});
}

bool lies_in(const fs::path& path, const fs::path& folder) {
  std::error_code ignored;
  const auto whole = [&](const fs::path& of) {
    return (fs::weakly_canonical(fs::absolute(of), ignored) / "").string();
  };
  return whole(path).starts_with(whole(folder));
}

void prepare_inputs(RunConfig config) {
  const auto decoder_of = [&](const ModelInputs& model) {
    adopt_adapter(config, model);
    sequence_length(config.data, model.description.architecture.context);
    return build_decoder(model.description.architecture,
                         {.freeze = config.train.freeze, .unfreeze = config.train.unfreeze, .lora = config.lora});
  };
  // What config.json alone can refute is refused before the weights are downloaded.
  check_privacy(config);
  const ModelInputs outline = open_model(config.model, Fetch::description);
  decoder_of(outline);
  ModelInputs model = open_model(outline.config, Fetch::everything);
  initial_weights(model, decoder_of(model).parameters, config.train.seed);
  check_records(config, open_data(config, model, Splits::both));
  if (model.config.revision != config.model.revision) {
    log::info("{} of {} is commit {}.", config.model.revision, config.model.path, model.config.revision);
  }
  log::info("Everything is in place: this config now trains without the network.");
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
