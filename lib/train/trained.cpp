#include "train/trained.h"

#include "base/log.h"
#include "train/results.h"

namespace trainer {
namespace {

std::optional<fs::path> result_in(const fs::path& run) {
  for (const char* name : {"model", "adapter"}) {
    if (fs::is_directory(run / name)) return run / name;
  }
  return std::nullopt;
}

DType stored_type(const ModelInputs& model) {
  const WeightFiles files = WeightFiles::open_folder(model.repository->folder());
  for (const std::string& name : stored_names(model.stored, model.stored.names.embedding + ".weight")) {
    const StoredTensor* tensor = files.find(name);
    if (tensor != nullptr && size_of(tensor->type) == 2) return tensor->type;
  }
  return DType::fp32;
}

}  // namespace

Subject select_subject(RunConfig& config, const std::string& name, Network network) {
  Subject subject{.name = name};
  const fs::path folder = expand_home(name);
  if (std::error_code error; fs::exists(folder / "metrics.jsonl", error)) {
    subject.name = result_in(folder).value();
  }
  const Repository repository = Repository::open(subject.name, "main", Repository::Kind::model, network);
  config.model = {.path = subject.name, .tokenizer = config.model.tokenizer};
  config.train.freeze = config.train.unfreeze = {};
  if (repository.find("adapter_config.json")) subject.kind = "adapter";
  config.lora =
      subject.kind == "adapter" && config.lora ? std::optional(LoraConfig{.base = config.lora->base}) : std::nullopt;
  return subject;
}

ParamSource weights_of(const Subject& subject, const ModelInputs& model, std::span<const ParamSpec> parameters) {
  return initial_weights(model, parameters, subject.seed);
}

Score score(Session& session, const std::optional<std::string>& name) {
  RunConfig& config = session.config;
  if (config.data.validation.empty() && config.data.validation_fraction == 0) {
    throw SettingError("data.validation",
                       "is not set, so there is nothing to evaluate on; name some files, or a fraction of data.train");
  }
  Subject subject{.name = config.model.path, .seed = config.train.seed};
  once_per_cache(session.ranks, session.ranks.on_this_host(), [&] {
    const auto result = result_in(config.output);
    if (name || result) subject = select_subject(config, name ? *name : result->string());
  });
  session.prepare(Splits::validation);
  if (session.model.adapter) subject.kind = "adapter";
  log::info("Evaluating the {} {}{}.", subject.kind, subject.name.empty() ? "that the config describes" : subject.name,
            subject.kind == "model" && session.model.is_random() ? ", with random weights" : "");
  ParamSource weights;
  session.ranks.together([&] { weights = weights_of(subject, session.model, session.parameters()); });
  session.start(weights);
  return {subject, session.evaluate(*session.data.validation)};
}

void export_subject(const ExportRequest& request) {
  const fs::path folder = (fs::absolute(request.to) / "").lexically_normal().parent_path();
  if (fs::is_symlink(folder) || (fs::exists(folder) && !(fs::is_directory(folder) && fs::is_empty(folder)))) {
    throw InputError("--to is {}, which exists, and an export replaces nothing; name a new folder",
                     request.to.string());
  }
  RunConfig config;
  const Subject subject = select_subject(config, request.from);
  const ModelInputs model = open_model(config.model, Fetch::everything);
  adopt_adapter(config, model);
  if (request.merge && !config.lora) {
    throw InputError("the {} {} has no LoRA adapter to merge; leave out --merge", subject.kind, subject.name);
  }
  const Decoder decoder =
      build_decoder(model.description.architecture,
                    {.freeze = config.train.freeze, .unfreeze = config.train.unfreeze, .lora = config.lora});
  const ParamSource weights = weights_of(subject, model, decoder.parameters);
  const ExportedModel exported{model, config, decoder.parameters, weights};
  const bool as_adapter = config.lora && !request.merge;
  if (as_adapter) {
    write_adapter(folder, exported, request.type.value_or(DType::fp32));
  } else {
    write_model(folder, exported, request.type ? *request.type : stored_type(model));
  }
  log::info("The {} {} is now {} in {}.", subject.kind, subject.name,
            as_adapter ? "a PEFT adapter" : "a Transformers model", request.to.string());
}

}  // namespace trainer
