#include "train/results.h"

#include "checkpoint/exporting.h"
#include "checkpoint/loading.h"

namespace trainer {

void write_model(const fs::path& folder, const ExportedModel& exported, const ParamSource& weights) {
  constexpr int64_t file_bytes = 5'000'000'000;
  const auto& [model, parameters, type, dropout] = exported;
  const fs::path temporary = temporary_beside(folder);
  fs::create_directories(temporary);
  write_tensors(temporary, shard_safetensors(declare_tensors(parameters, type), file_bytes), parameters, type, weights);
  write_atomically(temporary / "config.json", exported_config(model.description, type, dropout));
  if (model.tokenizer) model.tokenizer->save(temporary);
  publish(temporary, folder);
}

void export_result(Session& session, const fs::path& folder, const ParamSource& initial) {
  Engine& engine = *session.engine;
  Staging staging(engine.device(), engine.kernels());
  const ParamSource trained =
      gathering_source(engine.store(), session.parameters(), Field::master, staging, session.ranks);
  if (!session.ranks.leads()) return feed_tensors(session.parameters(), trained);
  write_model(folder, {session.model, session.parameters(), session.recipe.type, session.config.model.dropout},
              [&](const ParamSpec& spec, Range elements, float* out) {
                (spec.trained ? trained : initial)(spec, elements, out);
              });
}

}  // namespace trainer
