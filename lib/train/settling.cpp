#include "train/settling.h"

#include "base/error.h"
#include "data/dataset.h"

namespace trainer {
namespace {

DType type_of(Precision precision) {
  return precision == Precision::fp32 ? DType::fp32 : precision == Precision::bf16 ? DType::bf16 : DType::fp16;
}

int data_ranks(const ParallelConfig& parallel, const Hardware& hardware) {
  const int64_t per_copy = parallel.tensor * parallel.pipeline;
  if (hardware.ranks % per_copy != 0) {
    throw SettingError(parallel.tensor > 1 ? "parallel.tensor" : "parallel.pipeline",
                       "needs a multiple of {} ranks (tensor {} x pipeline {}), but there are {}", per_copy,
                       parallel.tensor, parallel.pipeline, hardware.ranks);
  }
  return static_cast<int>(hardware.ranks / per_copy);
}

Layout layout_for(const RunConfig& config, const Recipe& recipe, const Hardware& hardware) {
  const ParallelConfig& parallel = config.parallel;
  const int data = data_ranks(parallel, hardware);
  const int shard = parallel.sharding == Sharding::none ? 1 : static_cast<int>(parallel.shard_group.value_or(data));
  if (data % shard != 0) {
    throw SettingError("parallel.shard_group", "is {}, which does not divide the {} data-parallel ranks", shard, data);
  }
  Layout layout{.mesh = {static_cast<int>(parallel.pipeline), data / shard, shard, static_cast<int>(parallel.tensor)},
                .placement = {shard > 1 && parallel.sharding >= Sharding::zero2,
                              shard > 1 && parallel.sharding == Sharding::zero3, type_of(parallel.reduce_dtype)},
                .unit = parallel.unit,
                .recompute = *config.memory.recompute,
                .micro_batch_size = std::min(*config.train.micro_batch_size, ceil_div(recipe.batch_size, data)),
                .schedule = parallel.schedule};
  if (layout.recompute == Recompute::full && layout.placement.shard_gradients && parallel.pipeline == 1)
    layout.wave = 4;
  if (hardware.kind == DeviceKind::cuda) layout.logit_bytes *= 4;
  return layout;
}

template <class T>
std::vector<T> given_or(const std::optional<T>& given, std::vector<T> choices) {
  return given ? std::vector<T>{*given} : choices;
}

}  // namespace

Recipe settle_recipe(RunConfig& config, const Architecture& architecture, const Hardware& hardware, bool trains) {
  TrainConfig& train = config.train;
  config.device = hardware.kind;
  if (!train.precision) {
    train.precision = hardware.kind == DeviceKind::cpu ? Precision::fp32
                      : hardware.has_bf16              ? Precision::bf16
                                                       : Precision::fp16;
  }
  if (train.precision == Precision::bf16 && !hardware.has_bf16) {
    throw SettingError("train.precision", "is bf16, which GPUs before Ampere lack; use fp16");
  }
  if (!train.batch_size) train.batch_size = std::max(8, hardware.ranks);
  config.data.sequence_length = sequence_length(config.data, architecture.context);
  return {.architecture = architecture,
          .tuning = {trains, config.model.dropout, train.freeze, train.unfreeze, config.lora},
          .type = type_of(*train.precision),
          .optimizer = config.optimizer,
          .clip_norm = train.clip_norm,
          .seed = train.seed,
          .sequence_length = *config.data.sequence_length,
          .batch_size = *train.batch_size};
}

Layout settle_layout(RunConfig& config, const Recipe& recipe, const Hardware& hardware) {
  const int64_t per_rank = ceil_div(recipe.batch_size, data_ranks(config.parallel, hardware));
  const int64_t enough_tokens = hardware.kind == DeviceKind::cpu ? 2048 : 16384;
  std::vector<int64_t> sizes;
  for (int64_t size = std::min(per_rank, ceil_div(enough_tokens, recipe.sequence_length)); size > 0; size /= 2)
    sizes.push_back(size);

  const int64_t limit = config.memory.limit.value_or(hardware.memory);
  int64_t least = INT64_MAX;
  for (const Recompute recompute :
       given_or(config.memory.recompute, {Recompute::none, Recompute::light, Recompute::full})) {
    for (const Sharding sharding :
         given_or(config.parallel.sharding, {Sharding::zero1, Sharding::zero2, Sharding::zero3})) {
      for (const int64_t size : given_or(config.train.micro_batch_size, sizes)) {
        RunConfig candidate = config;
        candidate.memory.recompute = recompute;
        candidate.parallel.sharding = sharding;
        candidate.train.micro_batch_size = size;
        const Layout layout = layout_for(candidate, recipe, hardware);
        const int64_t bytes =
            rehearse(Blueprint(recipe, layout, 0), hardware.kind, open_dry_mesh(0, layout.mesh)).total();
        least = std::min(least, bytes);
        if (bytes > limit) continue;
        config = candidate;
        return layout;
      }
    }
  }
  throw SettingError("memory.limit", "is {} a rank, but the run needs at least {}", format_bytes(limit),
                     format_bytes(least));
}

}  // namespace trainer
