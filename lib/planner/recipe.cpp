#include "planner/recipe.h"

#include "base/error.h"
#include "data/dataset.h"
#include "inputs/privacy_rules.h"
#include "model/mixers/context.h"

namespace trainer {
namespace {

DType type_of(Precision precision) {
  return precision == Precision::fp32 ? DType::fp32 : precision == Precision::fp16 ? DType::fp16 : DType::bf16;
}

/// The divisors of `whole`, for a message.
std::string divisors_of(int64_t whole) {
  std::vector<std::string> divisors;
  for (int64_t part = 1; part <= whole; ++part) {
    if (whole % part == 0) divisors.push_back(std::to_string(part));
  }
  return list_of(divisors);
}

int shard_ranks(const ParallelConfig& parallel, const Hardware& hardware) {
  const int data = data_ranks(parallel, hardware);
  const int64_t shard = parallel.sharding == Sharding::none ? 1 : parallel.shard_group.value_or(data);
  if (data % shard != 0) {
    throw SettingError("parallel.shard_group", "is {}, which does not divide the {} data-parallel ranks; use {}", shard,
                       data, divisors_of(data));
  }
  const int64_t span = shard * parallel.tensor;
  if (shard < data && hardware.ranks_per_host % span != 0 && span % hardware.ranks_per_host != 0) {
    throw SettingError("parallel.shard_group", "is {}, so groups would straddle hosts of {} ranks; use {}", shard,
                       hardware.ranks_per_host, divisors_of(hardware.ranks_per_host / parallel.tensor));
  }
  return static_cast<int>(shard);
}

int expert_ranks(const ParallelConfig& parallel, int sharing_weights) {
  if (sharing_weights % parallel.expert == 0) return static_cast<int>(parallel.expert);
  throw SettingError("parallel.expert", "is {}, which does not divide the {} data-parallel ranks; use {}",
                     parallel.expert, sharing_weights, divisors_of(sharing_weights));
}

Architecture with_router_loss(Architecture architecture, const RunConfig& config, bool trains) {
  const std::optional<double> given = config.model.router_loss;
  if (architecture.mixture.experts == 0) {
    if (given > 0)
      throw SettingError("model.router_loss", "is {}, but the model has no experts; remove the key", *given);
    return architecture;
  }
  if (trains && config.privacy)
    throw SettingError("privacy", "cannot clip the examples' gradients in a mixture of experts; use a dense model");
  if (trains && config.train.precision == Precision::fp8)
    throw SettingError("train.precision", "is fp8, which a mixture of experts cannot use; set bf16");
  architecture.mixture.router_loss = given.value_or(architecture.mixture.router_loss);
  return architecture;
}

}  // namespace

int data_ranks(const ParallelConfig& parallel, const Hardware& hardware) {
  if (hardware.ranks_per_host % parallel.tensor != 0) {
    throw SettingError("parallel.tensor", "is {}, which does not divide the {} ranks of a host; use {}",
                       parallel.tensor, hardware.ranks_per_host, divisors_of(hardware.ranks_per_host));
  }
  const int64_t groups = hardware.ranks / parallel.tensor;
  if (hardware.ranks % (parallel.tensor * parallel.pipeline) != 0) {
    throw SettingError("parallel.pipeline", "is {}, which does not divide {} ranks / tensor {} = {}; use {}",
                       parallel.pipeline, hardware.ranks, parallel.tensor, groups, divisors_of(groups));
  }
  return static_cast<int>(groups / parallel.pipeline);
}

std::vector<int> context_choices(const ParallelConfig& parallel, const Architecture& model, const Hardware& hardware) {
  std::vector<int> degrees = context_degrees(model, static_cast<int>(parallel.tensor));
  std::erase_if(degrees, [data = data_ranks(parallel, hardware)](int degree) { return data % degree != 0; });
  return degrees;
}

int data_groups(const ParallelConfig& parallel, const Architecture& model, const Hardware& hardware) {
  const int data = data_ranks(parallel, hardware);
  const std::vector<int> degrees = context_choices(parallel, model, hardware);
  if (std::ranges::count(degrees, parallel.context) > 0) return data / static_cast<int>(parallel.context);
  std::vector<std::string> choices;
  choices.reserve(degrees.size());
  for (const int degree : degrees) choices.push_back(std::to_string(degree));
  const int64_t heads = model.heads / parallel.tensor;
  throw SettingError("parallel.context",
                     "is {}, but must divide both the attention heads{} ({}) and the data-parallel ranks ({}); use {}",
                     parallel.context, parallel.tensor > 1 ? " of a tensor rank" : "", heads, data, list_of(choices));
}

int64_t usual_mlp_chunk(int64_t tokens, DeviceKind kind) {
  // Each chunk reads and writes the MLP's fp32 gradients, which this many tokens' GEMMs hide.
  const int64_t chunk = kind == DeviceKind::cuda ? 4096 : 2048;
  return tokens > 2 * chunk ? chunk : 0;
}

int64_t least_logit_bytes(DeviceKind kind) { return int64_t{kind == DeviceKind::cuda ? 512 : 80} << 20; }

Layout layout_of(const RunConfig& config, const Recipe& recipe, const Hardware& hardware) {
  const ParallelConfig& parallel = config.parallel;
  const MemoryConfig& memory = config.memory;
  const int data = data_groups(parallel, recipe.architecture, hardware);
  const int shard = shard_ranks(parallel, hardware);
  const int64_t micro_batch_size = std::min(*config.train.micro_batch_size, ceil_div(recipe.batch_size, data));
  return {.mesh = {.pipeline = static_cast<int>(parallel.pipeline),
                   .replica = data_ranks(parallel, hardware) / shard,
                   .shard = shard,
                   .tensor = static_cast<int>(parallel.tensor),
                   .context = static_cast<int>(parallel.context),
                   .expert = expert_ranks(parallel, data_ranks(parallel, hardware))},
          .placement = {.shard_gradients = shard > 1 && parallel.sharding >= Sharding::zero2,
                        .shard_weights = shard > 1 && parallel.sharding == Sharding::zero3,
                        .reduce_type = type_of(parallel.reduce_dtype),
                        .offload = *memory.offload,
                        .offloaded_units = *memory.offloaded_units,
                        .offload_folder = memory.offload_path},
          .unit = parallel.unit,
          .recompute = *memory.recompute,
          .recomputed_blocks = *memory.recomputed_blocks,
          .micro_batch_size = micro_batch_size,
          .wave = static_cast<int>(std::min(*memory.wave, ceil_div(recipe.batch_size, data * micro_batch_size))),
          .schedule = *parallel.schedule,
          .logit_bytes = memory.logits.value_or(least_logit_bytes(hardware.kind)),
          .piece_tokens = hardware.kind == DeviceKind::cuda ? 1024 : 512,
          .clipping = recipe.privacy ? *config.privacy->method : Clipping::defer,
          .clipping_tiles = hardware.kind == DeviceKind::cuda ? 512 : 8,
          .mlp_chunk = memory.mlp_chunk.value_or(0),
          // A GPU needs a few hundred tiles of queries, and each of the CPU's threads a head of its own.
          .head_group_rows = hardware.kind == DeviceKind::cuda
                                 ? 32768
                                 : std::max<int64_t>(recipe.sequence_length, 4096) * hardware.threads};
}

Recipe resolve_recipe(RunConfig& config, const Architecture& architecture, const Hardware& hardware, bool trains) {
  TrainConfig& train = config.train;
  config.device = hardware.kind;
  if (!train.precision) {
    train.precision = hardware.kind == DeviceKind::cpu ? Precision::fp32
                      : hardware.has_bf16              ? Precision::bf16
                                                       : Precision::fp16;
  }
  if (type_of(*train.precision) == DType::bf16 && !hardware.has_bf16) {
    throw SettingError("train.precision", "needs bf16, which GPUs before Ampere lack; use fp16");
  }
  const bool fp8 = train.precision == Precision::fp8 && trains;
  if (fp8 && !hardware.has_fp8) {
    throw SettingError("train.precision",
                       "is fp8, which needs compute capability 8.9 (Ada or Hopper) or later, and {} has less; use auto",
                       hardware.name);
  }
  if (config.optimizer.state == StateType::bf16 && type_of(*train.precision) != DType::bf16 && trains) {
    throw SettingError("optimizer.state", "is bf16, which needs train.precision: bf16 or fp8");
  }
  if (config.parallel.reduce_dtype == Precision::fp16 && train.precision != Precision::fp16) {
    throw SettingError("parallel.reduce_dtype",
                       "is fp16, in which gradients vanish without train.precision: fp16's loss scale; use bf16");
  }
  if (trains) check_private_types(config);
  if (!train.batch_size) train.batch_size = std::max(8, hardware.ranks);
  config.data.sequence_length = sequence_length(config.data, architecture.context);
  return {.architecture = with_router_loss(architecture, config, trains),
          .tuning = {trains, config.model.dropout, train.freeze, train.unfreeze, config.lora, config.preference},
          .type = type_of(*train.precision),
          .optimizer = config.optimizer,
          .clip_norm = train.clip_norm,
          .seed = train.seed,
          .sequence_length = *config.data.sequence_length,
          .batch_size = *train.batch_size,
          .privacy = trains ? config.privacy : std::nullopt,
          .fp8 = fp8};
}

}  // namespace trainer
