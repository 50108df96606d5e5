#include <algorithm>
#include <array>

#include "base/format.h"
#include "config/spelling.h"
#include "importers/translation.h"

namespace trainer {
namespace {

// clang-format off
constexpr auto needless = std::to_array<Verdicts>({
    {"fp16.loss_scale* fp16.initial_scale_power fp16.*hysteresis fp16.min_loss_scale fp16.auto_cast",
     "the loss scale adjusts itself"},
    {"zero_optimization.overlap_comm zero_optimization.reduce_scatter zero_optimization.allgather_* "
     "zero_optimization.contiguous_gradients zero_optimization.*bucket_size zero_optimization.sub_group_size "
     "zero_optimization.stage3_max_* zero_optimization.*persistence_threshold zero_optimization.round_robin_gradients "
     "zero_optimization.memory_efficient_linear zero_optimization.zero_hpz_partition_size "
     "zero_optimization.mics_* zero_optimization.ignore_unused_parameters prescale_gradients "
     "gradient_predivide_factor sparse_gradients disable_allgather pipeline.*",
     "communication and its buffers are planned"},
    {"zero_optimization.offload_* zero_optimization.cpu_offload* aio.*", "offloading is planned, and its memory pinned"},
    {"zero_optimization.stage3_gather_* zero_optimization.elastic_checkpoint zero_optimization.load_from_fp32_weights "
     "checkpoint.*", "the result is always a whole model, and checkpoints resume on any layout"},
    {"steps_per_print wall_clock_breakdown memory_breakdown dump_state tensorboard.* csv_monitor.* flops_profiler.* "
     "comms_logger.*", "every step is logged, to metrics.jsonl and for TensorBoard"},
    {"zero_allow_untested_optimizer zero_force_ds_cpu_optimizer optimizer.legacy_fusion optimizer.params.torch_adam "
     "optimizer.params.fused bf16.immediate_grad_update", "there is one implementation of each optimizer"},
    {"data_types.grad_accum_dtype", "gradients are summed in fp32"},
    {"autotuning.*", "trainer plan and trainer compare do this"},
    {"scheduler.params.last_batch_iteration", "a checkpoint holds the schedule's position"}});

constexpr auto lacking = std::to_array<Verdicts>({
    {"amp.enabled", "use train.precision", "false"},
    {"wandb.enabled comet.enabled", "metrics go to metrics.jsonl and TensorBoard", "false"},
    {"zero_optimization.zero_quantized_*", "nothing is quantized on its way", "false"},
    {"optimizer.params.amsgrad optimizer.params.nesterov optimizer.params.dampening",
     "the optimizers are plain AdamW and SGD", "false"},
    {"optimizer.params.bias_correction", "AdamW always corrects its bias", "true"},
    {"scheduler.params.warmup_min_lr scheduler.params.warmup_min_ratio", "the warm-up starts at 0", "0"},
    {"scheduler.params.warmup_type", "the warm-up is linear", "linear"}});
// clang-format on

void translate_precision(Translation& t, bool alone) {
  const char* switches = "bf16.enabled bfloat16.enabled fp16.enabled fp16.fp16";
  if (t.is_on("bf16.enabled") == true || t.is_on("bfloat16.enabled") == true) {
    t.set("train.precision", "bf16", "bf16.enabled bfloat16.enabled");
  } else if (t.is_on("fp16.enabled") == true) {
    t.set("train.precision", t.word("fp16.type") == "bfloat16" ? "bf16" : "fp16", "fp16.enabled fp16.fp16 fp16.type");
  } else if (alone && !t.has_auto(switches)) {
    t.set("train.precision", "fp32", switches);
  }
  t.not_needed(format_text("{} fp16.type", switches), "train.precision is another");
}

/// Gradients travel in the type of training, where DeepSpeed knows of it.
void translate_reduction(Translation& t, HostTool host) {
  const std::string sent = t.word("communication_data_type");
  const std::optional<Precision> precision = t.config().train.precision;
  const bool knows_type = host == HostTool::neox || t.has_auto("bf16.enabled bfloat16.enabled fp16.enabled") ||
                          t.is_on("bf16.enabled") == true || t.is_on("bfloat16.enabled") == true ||
                          t.is_on("fp16.enabled") == true;
  if (!sent.empty()) {
    t.set("parallel.reduce_dtype", sent == "bfp16" ? "bf16" : sent, "communication_data_type");
  } else if (t.is_on("fp32_allreduce") == true) {
    t.set("parallel.reduce_dtype", "fp32", "fp32_allreduce");
  } else if (knows_type && (precision == Precision::bf16 || precision == Precision::fp16)) {
    t.set("parallel.reduce_dtype", precision == Precision::bf16 ? "bf16" : "fp16", "", "fp32 is more exact");
  }
  t.not_needed("fp32_allreduce", "parallel.reduce_dtype says how gradients travel");
}

void translate_optimizer(Translation& t) {
  const std::string type = t.word("optimizer.type");
  const bool is_adam = std::ranges::count(words_of("adam adamw fusedadam cpu_adam cpu_torch_adam"), type) > 0;
  if (is_adam || type == "sgd") {
    t.set("optimizer.name", is_adam ? "adamw" : "sgd", "optimizer.type");
  } else {
    t.unsupported("optimizer.type", "the optimizers are adamw and sgd, and this config uses adamw");
  }
  t.copy("optimizer.lr", "optimizer.params.lr", type.empty() || t.has_auto("optimizer.params.lr") ? "" : "1e-3");
  for (const std::string name : {"betas", "eps", "weight_decay", "momentum"}) {
    t.copy("optimizer." + name, "optimizer.params." + name);
  }
  if (type != "adamw" && t.config().optimizer.weight_decay > 0) {
    t.only("optimizer.params.adam_w_mode", "true", "weight decay is decoupled, as in AdamW");
  }
  t.not_needed("optimizer.params.adam_w_mode", "it changes nothing in this run");
}

void translate_scheduler(Translation& t, bool alone) {
  const std::string type = t.word("scheduler.type");
  // A file with an auto is Transformers', which then brings a schedule of its own.
  if (type.empty() && alone && !t.has_auto("*")) t.set("optimizer.schedule", "constant", "");
  if (type != "warmuplr" && type != "warmupdecaylr" && type != "warmupcosinelr") {
    return t.unsupported("scheduler.*", "the schedules are constant, linear and cosine, after a linear warm-up");
  }
  t.set("optimizer.schedule",
        type == "warmuplr"        ? "constant"
        : type == "warmupdecaylr" ? "linear"
                                  : "cosine",
        "scheduler.type",
        t.has_any("scheduler.params.warmup_type") ? "" : "DeepSpeed's warm-up is logarithmic, and this one linear");
  const char* peak = "scheduler.params.warmup_max_lr";
  t.copy("optimizer.lr", peak);
  if (type == "warmupdecaylr" && !t.has_any(peak) && !t.has_auto(peak)) {
    t.set("optimizer.lr", "1e-3", "scheduler.type",
          "without warmup_max_lr it peaks here, whatever the optimizer's rate");
  }
  const char* warmup = "scheduler.params.warmup_num_steps";
  t.copy("optimizer.warmup", warmup, t.has_auto(warmup) ? "" : "1000");
  t.copy("train.steps", "scheduler.params.total_num_steps");
  if (type != "warmupcosinelr") return;
  const double ratio = t.number("scheduler.params.cos_min_ratio").value_or(1e-4);
  t.set("optimizer.min_lr", format_text("{:.12g}", ratio * t.config().optimizer.lr), "scheduler.params.cos_min_ratio");
}

/// Whether `what`, the optimizer or the parameters, leaves the GPU.
bool offloads(const Translation& t, const std::string& what, const std::string& old_switch) {
  return t.word("zero_optimization.offload_" + what + ".device", "none") != "none" ||
         t.is_on("zero_optimization." + old_switch) == true;
}

void translate_layout(Translation& t) {
  const double otherwise = t.is_on("zero_optimization") == true ? 1 : 0;
  const std::string stage = spell_number(t.number("zero_optimization.stage").value_or(otherwise));
  t.set("parallel.sharding", stage == "0" ? "none" : "zero" + stage, "zero_optimization.stage zero_optimization");
  if (t.number("zero_optimization.mics_shard_size") > 0) {
    t.copy("parallel.shard_group", "zero_optimization.mics_shard_size");
  }
  if (t.number("tensor_parallel.autotp_size") > 0) t.copy("parallel.tensor", "tensor_parallel.autotp_size");
  t.not_needed("tensor_parallel.*", "parallel.tensor says it all");
  t.copy("parallel.context", "sequence_parallel_size");
  t.copy("parallel.pipeline", "pipeline.stages");
  if (t.has_any("activation_checkpointing.*")) t.set("memory.recompute", "full", "activation_checkpointing.*");

  const char* switches = "zero_optimization.offload_*.device zero_optimization.cpu_offload zero_optimization.*_params";
  const bool all = stage == "3" && offloads(t, "param", "cpu_offload_params");
  if (!all && !offloads(t, "optimizer", "cpu_offload")) {
    if (t.has_any(switches)) t.set("memory.offload", "none", switches);
    return;
  }
  t.set("memory.offload", all ? "all" : "optimizer", switches);
  if (t.word("zero_optimization.offload_optimizer.device") == "nvme" ||
      t.word("zero_optimization.offload_param.device") == "nvme") {
    t.copy("memory.offload_path",
           "zero_optimization.offload_optimizer.nvme_path zero_optimization.offload_param.nvme_path");
    t.require("memory.offload_path", "a folder on the disk to offload to");
  }
}

}  // namespace

void translate_deepspeed(Translation& t, HostTool host) {
  const bool alone = host == HostTool::none;
  if (alone) t.tool = "DeepSpeed";
  translate_layout(t);
  translate_precision(t, alone);
  t.tool = "DeepSpeed";
  const bool decides_clipping = (alone || !t.text("--deepspeed").empty()) && !t.has_auto("gradient_clipping");
  if (decides_clipping && !t.has_any("gradient_clipping"))
    t.set("train.clip_norm", "1", "", "before its release 0.19.3 it was 0, which is off");
  t.copy("train.clip_norm", "gradient_clipping");
  translate_reduction(t, host);
  translate_optimizer(t);
  translate_scheduler(t, alone);
  for (const Verdicts& row : lacking) t.judge(row);
  for (const Verdicts& row : needless) t.judge(row);
  t.not_needed("amp.* wandb.* comet.*", "that feature is not used here");
}

}  // namespace trainer
