#include "inputs/identifying.h"

#include "families/json_config.h"
#include "weights/checked_file.h"

namespace trainer {
namespace {

/// The sum of the checksums of this rank's share of the weight files' blocks.
uint64_t sum_weight_blocks(const WeightFiles& weights, const Ranks& ranks) {
  std::set<fs::path> paths;
  for (const std::string& name : weights.names()) paths.insert(weights.find(name)->file);
  uint64_t sum = 0;
  std::string block(size_t{4} << 20, '\0');
  for (const fs::path& path : paths) {
    const File file(path, File::Mode::read);
    const Range mine = even_part(ceil_div(file.size(), std::ssize(block)), ranks.size(), ranks.rank());
    for (int64_t i = mine.begin; i < mine.end; ++i) {
      const size_t bytes = file.read_some(i * std::ssize(block), block.data(), std::ssize(block));
      sum += std::stoull(checksum({block.data(), bytes}), nullptr, 16) * (2 * i + 1);
    }
  }
  return sum;
}

std::string weights_fingerprint(const ModelInputs& model, const Ranks& ranks, Reading reading) {
  if (model.is_random()) return "";
  const std::string commit = model.repository->commit();
  const bool is_recorded = model.adapter_base && !model.adapter_base->weights.empty();
  if (is_recorded && !commit.empty() && commit == model.adapter_base->commit) return model.adapter_base->weights;
  const bool reads = is_recorded || reading == Reading::always || (reading == Reading::unless_pinned && commit.empty());
  return reads ? fingerprint_of(*model.weights, model.stored, ranks) : "";
}

void refuse_other_base(const ModelInputs& model, const ModelIdentity& now) {
  std::vector<std::string> parts = changed_parts(*model.adapter_base, now);
  const bool other_tokenizer = std::erase(parts, "tokenizer") > 0;
  if (!parts.empty()) {
    throw InputError(
        "the adapter {} was trained on another base than {} is now: its {} changed. Put that base back, or name its "
        "folder as base_model_name_or_path in adapter_config.json. A run that was extended keeps its earlier model as "
        "model-step-N, and one that was restarted in OUTPUT.old-N",
        model.config.path, model.location, list_of(parts, "and"));
  }
  if (other_tokenizer && !model.config.tokenizer) {
    throw InputError("the adapter {} was trained with another tokenizer than it has now; put that one in its folder",
                     model.config.path);
  }
}

}  // namespace

ModelIdentity identify(const ModelInputs& model, const Ranks& ranks, Reading reading) {
  ranks.together([&] {
    // The hub's files were verified as they were downloaded.
    if (model.weights && model.repository->commit().empty()) model.weights->verify(ranks.rank(), ranks.size());
    if (model.adapter) model.adapter->files().verify(ranks.rank(), ranks.size());
  });
  ModelIdentity identity{.architecture = fingerprint_of(model.stored),
                         .tied = model.stored.tied,
                         .commit = model.is_random() ? "" : model.repository->commit(),
                         .weights = weights_fingerprint(model, ranks, reading),
                         .end_tokens = model.taught_ends,
                         .chats = model.taught_chat,
                         .rope_scaling = model.config.rope_scaling,
                         .context = model.config.path.empty() ? std::nullopt : model.config.shape.context};
  ranks.together([&] {
    if (model.adapter) identity.adapter = fingerprint_of(model.adapter->files());
    if (model.tokenizer) identity.tokenizer = fingerprint_of(*model.tokenizer);
    if (model.adapter_base) refuse_other_base(model, identity);
  });
  return identity;
}

bool was_overwritten(const ModelInputs& model, const ModelIdentity& identity) try {
  if (model.adapter && model.adapter->files().were_touched() &&
      fingerprint_of(model.adapter->files()) != identity.adapter) {
    return true;
  }
  return model.weights && model.weights->were_touched() &&
         fingerprint_of(*model.weights, model.stored, Ranks()) != identity.weights;
} catch (const Error&) {
  return true;  // They are cut short, or gone.
}

std::string checksum_of_files(const ModelInputs& model, const Ranks& ranks) {
  uint64_t mine = 0;
  ranks.together([&] {
    if (model.weights && model.repository->commit().empty()) mine = sum_weight_blocks(*model.weights, ranks);
  });
  uint64_t sum = 0;
  for (const std::string& share : ranks.gather(std::to_string(mine))) sum += std::stoull(share);
  if (!model.config.path.empty()) return checksum(model.description.config_json + std::to_string(sum));
  // The release that recorded these wrote a new model's config without this key.
  JsonConfig made(model.description.config_json);
  made.erase("pad_token_id");
  return checksum(made.dump() + std::to_string(sum));
}

}  // namespace trainer
