#include "train/trained.h"

#include "base/log.h"
#include "config/load.h"
#include "train/results.h"
#include "train/run_folder.h"

namespace trainer {
namespace {

/// `name`, or the weights of the run that it names.
std::string weights_named(const std::string& name) {
  const fs::path folder = expand_home(name);
  if (std::error_code missing; !fs::exists(folder / "metrics.jsonl", missing)) return name;
  if (const auto weights = newest_weights(folder)) return *weights;
  throw InputError("the run {} has no result and no whole checkpoint yet", name);
}

Subject select_checkpoint(RunConfig& config, const Checkpoint& checkpoint) {
  const RunConfig run = load_config(checkpoint.config_file()).config;
  const std::optional<std::string> tokenizer = config.model.tokenizer;
  config.model = run.model;
  if (tokenizer) config.model.tokenizer = tokenizer;
  config.lora = run.lora;
  config.train.freeze = run.train.freeze;
  config.train.unfreeze = run.train.unfreeze;
  // If nothing was frozen, the base's weights need not even be there.
  if (!run.lora && run.train.freeze.empty()) config.model.init = Init::random;
  return {"checkpoint", checkpoint.folder(), run.train.seed, run.train.precision, checkpoint};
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

Subject select_subject(RunConfig& config, const std::string& name) {
  const std::string path = weights_named(name);
  if (std::error_code missing; fs::is_directory(expand_home(path), missing) && Checkpoint::is_one(expand_home(path))) {
    return select_checkpoint(config, Checkpoint(expand_home(path)));
  }
  const bool is_adapter = Repository::open(path).find("adapter_config.json").has_value();
  config.model = {.path = path, .tokenizer = config.model.tokenizer};
  config.train.freeze = config.train.unfreeze = {};
  config.lora = is_adapter && config.lora ? std::optional(LoraConfig{.base = config.lora->base}) : std::nullopt;
  return {is_adapter ? "adapter" : "model", path};
}

ParamSource weights_of(const Subject& subject, const ModelInputs& model, std::span<const ParamSpec> parameters,
                       const Ranks& ranks) {
  ParamSource base;
  ranks.together([&] { base = initial_weights(model, parameters, subject.seed); });
  if (!subject.checkpoint) return base;
  const CheckpointInfo& info = subject.checkpoint->info();
  if (!model.is_random() && model_fingerprint(model, ranks) != RunRecord{info.config, info.notes}.note("model")) {
    throw InputError("{} takes its frozen tensors from {}, which has changed since; put that model back", subject.name,
                     model.config.path);
  }
  return [base, masters = subject.checkpoint->source(Field::master)](
             const ParamSpec& spec, Range elements, float* out) { (spec.tuned ? masters : base)(spec, elements, out); };
}

Score score(Session& session, const std::optional<std::string>& name) {
  RunConfig& config = session.config;
  if (config.data.validation.empty() && config.data.validation_fraction == 0) {
    throw SettingError("data.validation",
                       "is not set, so there is nothing to evaluate on; name some files, or a fraction of data.train");
  }
  Subject subject{.name = config.model.path, .seed = config.train.seed};
  // The leader looks, since the run may be writing checkpoints meanwhile.
  std::string chosen;
  session.ranks.together([&] {
    if (!session.ranks.leads()) return;
    const fs::path run = config.output;
    const bool has_result = fs::is_directory(run / "model") || fs::is_directory(run / "adapter");
    if (name || has_result) chosen = name ? weights_named(*name) : newest_weights(run).value().string();
  });
  chosen = session.ranks.broadcast(chosen);
  if (!chosen.empty()) session.ranks.together([&] { subject = select_subject(config, chosen); });
  session.prepare(Splits::validation);
  if (session.model.adapter && !subject.checkpoint) subject.kind = "adapter";
  log::info("Evaluating the {} {}{}.", subject.kind, subject.name.empty() ? "that the config describes" : subject.name,
            subject.kind == "model" && session.model.is_random() ? ", with random weights" : "");
  session.start(weights_of(subject, session.model, session.parameters(), session.ranks));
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
  config.train.precision = subject.precision;
  const Recipe recipe = settle_recipe(config, model.description.architecture, Hardware{}, false);
  const Decoder decoder = build_decoder(recipe.architecture, recipe.tuning);
  const ParamSource weights = weights_of(subject, model, decoder.parameters, Ranks());
  ExportedModel exported{model, config, decoder.parameters, weights};
  if (subject.checkpoint) exported.origin = &subject.checkpoint->info();
  if (const fs::path card = expand_home(subject.name) / "README.md"; !subject.checkpoint && fs::is_regular_file(card)) {
    exported.earlier_card = read_text(card);
  }
  const bool as_adapter = config.lora && !request.merge;
  if (as_adapter) {
    write_adapter(folder, exported, request.type.value_or(DType::fp32));
  } else {
    write_model(folder, exported, request.type.value_or(subject.checkpoint ? recipe.type : stored_type(model)));
  }
  log::info("The {} {} is now {} in {}.", subject.kind, subject.name,
            as_adapter ? "a PEFT adapter" : "a Transformers model", request.to.string());
}

}  // namespace trainer
