#include "run/run.h"

#include "base/log.h"
#include "checkpoint/loading.h"
#include "comm/binding.h"
#include "config/describe.h"
#include "config/load.h"
#include "engine/fast_paths.h"
#include "inputs/agreement.h"
#include "inputs/privacy_rules.h"
#include "planner/search.h"

namespace trainer {

void copy_layout(RunConfig& to, const RunConfig& from) {
  const double timeout = to.parallel.timeout;
  to.parallel = from.parallel;
  to.parallel.timeout = timeout;
  to.memory = from.memory;
  to.cuda.attention = from.cuda.attention;
  to.train.micro_batch_size = from.train.micro_batch_size;
  if (to.privacy && from.privacy) to.privacy->method = from.privacy->method;
}

Session::Session(RunConfig config, const Ranks& ranks)
    : config(std::move(config)), watchdog(ranks, this->config.parallel.timeout) {
  this->ranks = ranks.host_by_host();
}

void Session::open_hardware() {
  if (device) return;
  on_host = ranks.on_this_host();
  const GpuBinding binding = bind_near_gpus(ranks, on_host, config.device);
  if (!binding.warning.empty()) log::warning("{}", binding.warning);
  const int sharing = ranks_sharing_cores(on_host);
  ranks.together([&] { device = open_device(config.device, on_host.rank(), sharing); });
  watchdog.watch(*device);
  hardware = detect_hardware(*device, ranks);
}

void Session::prepare(Splits splits) {
  if (splits == Splits::both) ranks.together([&] { check_privacy(config); });
  open_hardware();
  // The run is planned before anything large is downloaded or tokenized.
  std::string planned;
  ranks.together([&] {
    if (!ranks.leads()) return;
    model = open_model(config.model, Fetch::description);
    RunConfig stage_map = config;
    adopt_adapter(stage_map, model);
    const Recipe rough = settle_recipe(stage_map, model.description.architecture, hardware, splits == Splits::both);
    planned = to_yaml(fitting_plan(stage_map, rough, hardware).config);
  });
  const std::string planned_shape = fingerprint_of(model.description.architecture);
  config.model.revision = ranks.broadcast(model.config.revision);
  once_per_cache(ranks, on_host, [&] {
    model = open_model(config.model, Fetch::everything, on_host.leads() ? Network::allowed : Network::cache_only);
    data = open_data(config, model, splits);
  });
  agree_on_inputs(ranks, model, data);
  settle_data(config.data, data);
  // The plan stands, unless the tokenizer has grown the vocabulary or the weights have untied the head.
  planned = ranks.broadcast(planned_shape == fingerprint_of(model.description.architecture) ? planned : "");
  if (!planned.empty()) copy_layout(config, parse_config(planned, "the plan"));
  settle(splits == Splits::both);
  if (splits == Splits::validation) return;
  teach_end_tokens(model, config.data);
  // Only now is a default batch size known.
  check_records(config, data);
  remark_on_tuning(model, parameters());
}

void Session::settle(bool trains) {
  adopt_adapter(config, model);
  recipe = settle_recipe(config, model.description.architecture, hardware, trains);
  settle_fp8(recipe, *device, backend_of(device->kind()), ranks);
  const Plan plan = fitting_plan(config, recipe, hardware);
  config = plan.config;
  layout = plan.layout;
  forecast = plan.forecast;
  settle_attention(config.cuda, *device, recipe, layout, ranks);
  whole_ = build_decoder(recipe.architecture, recipe.tuning);
}

void Session::start(const ParamSource& weights) {
  const Backend backend = open_fast_paths(config.cuda, *device, recipe, layout, ranks);
  if (profiles) profiler.emplace(*device);
  Mesh mesh = open_mesh(ranks, layout.mesh, device->kind());
  engine = std::make_unique<Engine>(RankPlan(recipe, layout, ranks.rank()), *device, std::move(mesh),
                                    Kernels(device->compute(), backend),
                                    recipe.privacy ? std::optional(agree_on_secret(ranks)) : std::nullopt);
  load_weights(engine->store(), engine->rank_plan().decoder.parameters, weights, *device, engine->kernels(), ranks);
}

Session::Evaluation Session::evaluate(const Dataset& sequences) {
  double sum = 0;
  int64_t targets = 0;
  for (int64_t first = 0; first < sequences.size() || engine->unfinished() > 0; first += recipe.batch_size) {
    std::vector<Sequence> batch;
    for (int64_t i = first; i < std::min(first + recipe.batch_size, sequences.size()); ++i)
      batch.push_back(sequences.sequence(i));
    if (!batch.empty()) engine->evaluate(batch);
    if (first == 0) continue;
    const StepResult result = engine->finish();
    sum += result.state.loss_sum;
    targets += result.targets;
  }
  return {sum / static_cast<double>(targets), targets};
}

void with_session(const RunConfig& config, const Fatal& fatal, const std::function<void(Session&)>& work) {
  const Job job;
  if (!job.ranks().leads()) log::set_level(log::Level::error);
  Session session(config, job.ranks());
  try {
    agree_on_program(session.ranks);
    agree_on_config(session.ranks, config);
    work(session);
  } catch (const std::exception& error) {
    fatal(error);
  }
}

}  // namespace trainer
