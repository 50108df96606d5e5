#include "run/run.h"

#include "base/log.h"
#include "checkpoint/loading.h"
#include "comm/binding.h"
#include "config/describe.h"
#include "config/load.h"
#include "engine/fast_paths.h"
#include "inputs/agreement.h"
#include "inputs/privacy_rules.h"
#include "run/record.h"

namespace trainer {

void Worker::open_hardware(std::optional<DeviceKind> kind) {
  on_host = ranks.on_this_host();
  const GpuBinding binding = bind_near_gpus(ranks, on_host, kind);
  if (!binding.warning.empty()) log::warning("{}", binding.warning);
  const int sharing = ranks_sharing_cores(on_host);
  ranks.together([&] { device = open_device(kind, on_host.rank(), sharing); });
  watchdog.watch(*device);
  hardware = detect_hardware(*device, ranks);
}

ResolvedRun Worker::admit(ResolvedRun run) const {
  self_test_fp8(run.recipe, *device, backend_of(device->kind()), ranks);
  require_fit(run, run.recipe, run.hardware);
  resolve_attention(run.config.cuda, *device, run.recipe, run.layout, ranks);
  return run;
}

Engine& Worker::start(const ResolvedRun& run, const ParamSource& weights, bool profiles) {
  const Backend backend = open_fast_paths(run.config.cuda, *device, run.recipe, run.layout, ranks);
  if (profiles) profiler.emplace(*device);
  Mesh mesh = open_mesh(ranks, run.layout.mesh, device->kind());
  engine = std::make_unique<Engine>(RankPlan(run.recipe, run.layout, ranks.rank()), *device, std::move(mesh),
                                    Kernels(device->compute(), backend),
                                    run.recipe.privacy ? std::optional(agree_on_secret(ranks)) : std::nullopt);
  load_weights(engine->store(), engine->rank_plan().decoder.parameters, weights, *device, engine->kernels(), ranks);
  return *engine;
}

Run prepare_run(Worker& worker, RunConfig config, const RunRecord* recorded, Splits splits) {
  const Ranks& ranks = worker.ranks;
  const bool trains = splits == Splits::both;
  if (recorded != nullptr) config = with_recorded_experiment(config, *recorded);
  if (trains) ranks.together([&] { check_privacy(config); });
  worker.open_hardware(config.device);
  // The run is planned before anything large is downloaded or tokenized.
  ModelInputs model;
  std::string planned;
  ranks.together([&] {
    if (!ranks.leads()) return;
    model = open_model(config.model, Fetch::description);
    const ResolvedRun early = resolve(config, recorded, model, worker.hardware, trains);
    require_fit(early, early.recipe, early.hardware);
    planned = to_yaml(early.config);
  });
  const std::string planned_shape = fingerprint_of(model.description.architecture);
  config.model.revision = ranks.broadcast(model.config.revision);
  DataSets data;
  once_per_cache(ranks, worker.on_host, [&] {
    model =
        open_model(config.model, Fetch::everything, worker.on_host.leads() ? Network::allowed : Network::cache_only);
    data = open_data(config, model, splits);
  });
  agree_on_inputs(ranks, model, data);
  resolve_data(config.data, data);
  // The plan stands, unless the tokenizer has grown the vocabulary or the weights have untied the head.
  planned = ranks.broadcast(planned_shape == fingerprint_of(model.description.architecture) ? planned : "");
  if (!planned.empty()) copy_layout(config, parse_config(planned, "the plan"));
  ResolvedRun run = worker.admit(resolve(config, planned.empty() ? recorded : nullptr, model, worker.hardware, trains));
  if (trains) {
    teach_end_tokens(model, run.config.data, data.has_conversations);
    check_records(run.config, data);  // Only now is a default batch size known.
    remark_on_tuning(model, run.parameters);
  }
  return {std::move(run), ranks, std::move(model), std::move(data)};
}

Evaluation evaluate(Engine& engine, const Dataset& data) {
  const int64_t batch_size = engine.rank_plan().recipe.batch_size;
  double sum = 0;
  int64_t targets = 0;
  for (int64_t first = 0; first < data.size() || engine.unfinished() > 0; first += batch_size) {
    std::vector<Sequence> batch;
    for (int64_t i = first; i < std::min(first + batch_size, data.size()); ++i) batch.push_back(data.sequence(i));
    if (!batch.empty()) engine.evaluate(batch);
    if (first == 0) continue;
    const StepResult result = engine.finish();
    sum += result.state.loss_sum;
    targets += result.targets;
  }
  return {sum / static_cast<double>(targets), targets};
}

}  // namespace trainer
