#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "base/format.h"
#include "config/spelling.h"
#include "importers/equivalents.h"

namespace trainer {
namespace {

// The flags of Transformers 4 and 5 that have no equivalent, spelt out, since an abbreviation is completed from them.
// clang-format off
constexpr auto verdicts = std::to_array<Verdicts>({
    {"--overwrite_output_dir", "a result is never overwritten; trainer --restart moves it aside"},
    {"--token --use_auth_token --cache_dir", "HF_TOKEN and HF_HOME are read from the environment"},
    {"--use_fast_tokenizer --preprocessing_num_workers --overwrite_cache --streaming --remove_unused_columns "
     "--label_names --length_column_name --dataloader_num_workers --dataloader_pin_memory --dataloader_in_order "
     "--dataloader_persistent_workers --dataloader_prefetch_factor --dataloader_multiprocessing_context",
     "the token cache serves the data"},
    {"--logging_steps --logging_strategy --logging_dir --logging_first_step --logging_nan_inf_filter --log_level "
     "--log_level_replica --log_on_each_node --disable_tqdm --run_name --project --skip_memory_metrics --debug "
     "--include_tokens_per_second --include_num_input_tokens_seen",
     "every step is logged in the output folder, to metrics.jsonl and for TensorBoard"},
    {"--per_device_eval_batch_size --per_gpu_eval_batch_size --eval_accumulation_steps --prediction_loss_only "
     "--bf16_full_eval --fp16_full_eval --eval_on_start --eval_delay --eval_do_concat_batches --eval_use_gather_object "
     "--include_for_metrics --include_inputs_for_metrics --batch_eval_metrics --metric_for_best_model "
     "--greater_is_better --do_predict", "evaluation measures the loss, with the layout of training"},
    {"--save_safetensors --save_on_each_node --save_only_model --restore_callback_states_from_checkpoint "
     "--enable_jit_checkpoint --ignore_data_skip", "a checkpoint holds all that a resume needs"},
    {"--local_rank --ddp_backend --ddp_bucket_cap_mb --ddp_broadcast_buffers --ddp_find_unused_parameters "
     "--ddp_static_graph --average_tokens_across_devices", "communication is planned"},
    {"--low_cpu_mem_usage --auto_find_batch_size --torch_empty_cache_steps --gradient_checkpointing_kwargs --use_cache",
     "memory is planned"},
    {"--torch_compile --torch_compile_backend --torch_compile_mode --use_liger_kernel --liger_kernel_config --tf32 "
     "--attn_implementation --fp16_opt_level --half_precision_backend --fp16_backend --full_determinism",
     "the kernels are the trainer's own"},
    {"--trust_remote_code", "no code from a model or a data set is run"},
    {"--hub_model_id --hub_strategy --hub_token --hub_private_repo --hub_always_push --hub_revision --trackio_space_id "
     "--trackio_bucket_id --trackio_static_space_id", "nothing is uploaded; hf upload publishes the result"},
    {"--do_train", "use trainer eval with this config", "true"},
    {"--report_to", "metrics go to metrics.jsonl and TensorBoard's event files, which W&B can read", "none tensorboard"},
    {"--push_to_hub", "hf upload publishes the result", "false"},
    {"--keep_linebreaks", "a text file keeps its line breaks", "true"},
    {"--dataloader_drop_last", "an epoch's last batch may be short", "false"},
    {"--group_by_length", "sequences are never padded", "false"},
    {"--label_smoothing_factor --neftune_noise_alpha", "the loss is plain cross-entropy", "0"},
    {"--max_eval_samples", "all of the validation data is evaluated", ""},
    {"--data_seed", "train.seed decides the order of the data too", ""},
    {"--resume_from_checkpoint", "Transformers' optimizer state is not read; model.path takes the weights", ""},
    {"--model_type --config_overrides", "describe a new model with model.family, layers, hidden and heads", ""},
    {"--optim_args --optim_target_modules --adafactor", "the optimizers are plain AdamW and SGD", "false"},
    {"--accelerator_config --parallelism_config --tp_size", "write it in the parallel section", ""}});
// clang-format on

void translate_model(Translation& t) {
  carry(t, "model.path");
  if (!t.has_any("--model_name_or_path") && t.has_any("--config_name")) {
    t.copy("model.path", "--config_name");
    t.set("model.init", "random", "--config_name");
  } else {
    t.only("--config_name", t.word("--model_name_or_path"), "a model is read with its own config.json");
  }
  carry(t, "model.revision");
  carry(t, "model.tokenizer");

  const std::string type = t.first_of("--dtype --torch_dtype");
  const bool is_bf16 = t.is_on("--bf16") == true;
  if (is_bf16 || t.is_on("--fp16") == true) {
    t.set("train.precision", is_bf16 ? "bf16" : "fp16", is_bf16 ? "--bf16" : "--fp16");
  } else if (t.word(type) != "auto") {
    t.set("train.precision", t.word(type) == "bfloat16" ? "bf16" : t.word(type) == "float16" ? "fp16" : "fp32", type);
  }
  t.not_needed("--bf16 --fp16 " + type, "train.precision decides every type");
  if (t.is_on("--use_cpu") == true || t.is_on("--no_cuda") == true) t.set("device", "cpu", "--use_cpu --no_cuda");
  t.not_needed("--use_cpu --no_cuda", "a GPU is used if there is one");
}

void translate_data(Translation& t, bool evaluates) {
  const char* percentage = "--validation_split_percentage";
  const auto hold_out = [&] {
    t.set("data.validation", spell_number(t.number(percentage).value_or(5) / 100), percentage);
  };
  std::string name = t.text("--dataset_name");
  if (name == "wikitext") name = "Salesforce/wikitext";
  if (name.empty()) {
    t.copy("data.train", "--train_file");
    t.has_any("--validation_file") ? t.copy("data.validation", "--validation_file") : hold_out();
  } else if (std::ranges::count(name, '/') == 1) {
    const std::string subset = t.text("--dataset_config_name");
    const std::string folder =
        format_text("hf://datasets/{}/{}/", name, subset.empty() || subset == "default" ? "**" : subset);
    t.set("data.train", folder + "train-*.parquet", "--dataset_name --dataset_config_name",
          "if it is stored as Parquet");
    if (t.has_any(percentage)) {
      hold_out();
    } else if (evaluates) {
      t.set("data.validation", folder + "validation-*.parquet", "--do_eval --eval_strategy --evaluation_strategy",
            "or 0.05 if it has no such files");
    }
  } else {
    t.unsupported("--dataset_name --dataset_config_name", "name its files in data.train; a hub id needs its owner");
  }
  t.not_needed("--train_file --validation_file --dataset_config_name --validation_split_percentage --do_eval",
               "the other flags decide the data");
  carry(t, "data.sequence_length", "1024");
  carry(t, "data.max_sequences");
  t.set("data.append_eos", "false", "");
  if (t.word("--train_sampling_strategy") == "sequential") t.set("data.shuffle", "false", "--train_sampling_strategy");
  t.only("--train_sampling_strategy", "random sequential", "sequences are never padded");
}

void translate_schedule(Translation& t) {
  const std::string type = t.word("--lr_scheduler_type", "linear");
  const std::string shape = type.substr(0, type.find("_with_"));
  t.only("--lr_scheduler_type", "linear cosine constant constant_with_warmup cosine_with_min_lr",
         "the schedules are constant, linear and cosine");
  if (t.has_any("--lr_scheduler_type") && (shape == "linear" || shape == "cosine" || shape == "constant")) {
    t.set("optimizer.schedule", shape, "--lr_scheduler_type");
  }
  t.copy("optimizer.min_lr", "--lr_scheduler_kwargs.min_lr");
  if (const auto rate = t.number("--lr_scheduler_kwargs.min_lr_rate")) {
    t.set("optimizer.min_lr", format_text("{:.12g}", *rate * t.config().optimizer.lr),
          "--lr_scheduler_kwargs.min_lr_rate");
  }
  if (type == "constant" && !t.has_any("scheduler.type")) {
    return t.not_needed("--warmup_steps --warmup_ratio", "Transformers' constant schedule has no warm-up");
  }
  if (t.number("--warmup_steps") > 0 || !t.has_any("--warmup_ratio")) {
    t.copy("optimizer.warmup", "--warmup_steps --warmup_ratio");
  } else if (t.number("--warmup_ratio") < 1) {
    t.copy("optimizer.warmup", "--warmup_ratio --warmup_steps");
  } else {
    t.unsupported("--warmup_ratio --warmup_steps", "a warm-up is a number of steps, or a fraction below 1");
  }
}

void translate_optimizer(Translation& t) {
  t.only("--optim", "adamw_torch adamw_torch_fused adamw_torch_xla adamw_hf adamw_apex_fused sgd",
         "the optimizers are adamw and sgd, and this config uses adamw; optimizer.state: bf16 saves memory");
  if (t.word("--optim") == "sgd") t.set("optimizer.name", "sgd", "--optim");
  for (const char* key : {"optimizer.lr", "optimizer.weight_decay", "optimizer.eps", "train.clip_norm"}) carry(t, key);
  if (t.has_any("--adam_beta1 --adam_beta2")) {
    const std::string betas = format_text("[{}, {}]", spell_number(t.number("--adam_beta1").value_or(0.9)),
                                          spell_number(t.number("--adam_beta2").value_or(0.999)));
    t.set("optimizer.betas", parse_yaml(betas, "betas"), "--adam_beta1 --adam_beta2");
  }
}

void translate_course(Translation& t) {
  t.set("train.epochs", "3", "");
  if (t.word("--save_strategy") == "no") {
    t.set("checkpoint.every", "never", "--save_strategy");
  } else {
    translate_interval(t, "checkpoint.every", "--save_strategy", "--save_steps");
  }
  if (t.number("--save_total_limit") > 0) carry(t, "checkpoint.keep");

  const std::string strategy = t.first_of("--eval_strategy --evaluation_strategy");
  const bool evaluates_often = t.word(strategy, "no") != "no";
  if (evaluates_often) {
    translate_interval(t, "train.eval_every", strategy, t.has_any("--eval_steps") ? "--eval_steps" : "--logging_steps");
  }
  t.not_needed("--save_steps --save_total_limit --eval_steps " + strategy, "it has no effect with these strategies");
  translate_data(t, evaluates_often || t.is_on("--do_eval") == true);
  translate_best_result(t);
}

/// The words of --fsdp, and what a bare one leaves to --fsdp_config.
std::vector<std::string> fsdp_words(const Translation& t) {
  const Yaml* flag = t.find("--fsdp");
  // For axolotl, the section alone turns it on.
  if (flag == nullptr && t.tool == "axolotl" && t.has_any("--fsdp_config.*")) return {"true"};
  if (flag == nullptr || (flag->text.empty() && flag->quoted)) return {};
  std::string words = flag->text;
  for (const Yaml& item : flag->items) words += " " + item.text;
  return words_of(words.empty() ? "true" : lower_case(words));
}

void translate_fsdp(Translation& t, std::optional<int> ranks) {
  const char* names = "--fsdp --fsdp_*";
  const std::vector<std::string> words = fsdp_words(t);
  if (words.empty() || words.front() == "false") return t.not_needed(names, "FSDP is off");
  const auto option = [&](const char* spellings) {
    std::string globs;
    for (const std::string& name : words_of(spellings)) {
      globs += format_text(" --fsdp_config.{0} --fsdp_config.fsdp_{0}", name);
    }
    return t.first_of(globs);
  };
  const std::string reshard = option("reshard_after_forward sharding_strategy");
  std::string sharding = t.word(reshard, "true");
  sharding = sharding == "true" ? "full_shard" : sharding == "false" ? "shard_grad_op" : sharding;
  for (const std::string& word : words) {
    if (word.find("shard") != std::string::npos) {
      sharding = word;
    } else if (word != "true" && word != "auto_wrap" && word != "offload") {
      t.unsupported("--fsdp", "one of its words is unknown");
    }
  }
  t.set("parallel.sharding", sharding, "--fsdp " + reshard);
  if (sharding.starts_with("hybrid")) {
    t.set("parallel.shard_group", std::to_string(std::gcd(ranks.value_or(8), 8)), "--fsdp", "make it a host's GPUs");
  }
  const std::string offload = option("cpu_offload offload_params");
  if (std::ranges::count(words, "offload") > 0 || t.is_on(offload) == true) {
    t.set("memory.offload", "all", "--fsdp " + offload);
  }
  const std::string checkpointing = option("activation_checkpointing");
  if (t.is_on(checkpointing) == true) t.set("memory.recompute", "full", checkpointing);
  const std::string size = t.has_any("--fsdp_min_num_params") ? "--fsdp_min_num_params" : option("min_num_params");
  if (t.number(size) > 0) {
    t.copy("parallel.unit", size);
  } else if (t.has_any("--fsdp_*layer_cls_to_wrap")) {
    t.set("parallel.unit", "block", "--fsdp_*layer_cls_to_wrap");
  }
  t.not_needed(names, "gathering and prefetching are planned");
}

}  // namespace

std::span<const Verdicts> run_clm_verdicts() { return verdicts; }

std::vector<std::string> run_clm_flags() {
  std::string names;
  for (const Equivalent& row : equivalents()) names += format_text(" {}", row.names);
  for (const Verdicts& row : verdicts) names += format_text(" {}", row.names);
  std::vector<std::string> flags = words_of(names);
  std::erase_if(flags, [](const std::string& name) { return !name.starts_with("--"); });
  return flags;
}

void translate_interval(Translation& t, const std::string& key, const std::string& strategy, const std::string& steps) {
  const std::string names = steps + " " + strategy;
  const double every = t.number(steps).value_or(500);
  const TrainConfig train = t.config().train;
  if (t.word(strategy) == "epoch") {
    t.set(key, "epoch", strategy);
  } else if (t.word(strategy, "steps") != "steps") {
    t.unsupported(strategy, format_text("give {} a number of steps, or epoch", key));
  } else if (every >= 1) {
    t.set(key, spell_number(every), names);
  } else if (train.steps) {
    t.set(key, spell_number(std::ceil(every * static_cast<double>(*train.steps))), names);
  } else {
    t.set(key, spell_number(every * *train.epochs) + " epochs", names);
  }
}

void translate_best_result(Translation& t) {
  const char* names = "--load_best_model_at_end early_stopping_patience";
  const bool is_patient = t.number("early_stopping_patience") > 0;
  if (!is_patient && t.is_on("--load_best_model_at_end") != true) return t.not_needed(names, "it is off");
  if (!t.config().train.eval_every) return t.unsupported(names, "it needs data.validation and train.eval_every");
  t.set("train.result", "best", names);
  if (is_patient) carry(t, "train.patience");
  t.only("--metric_for_best_model", "loss eval_loss", "the best weights are those with the lowest validation loss");
  t.only("--greater_is_better", "false", "the best weights are those with the lowest validation loss");
}

void translate_training_arguments(Translation& t, std::optional<int> ranks) {
  translate_optimizer(t);
  translate_schedule(t);
  carry(t, "train.epochs");
  if (t.number("--max_steps") > 0) carry(t, "train.steps");
  t.not_needed("--max_steps", "train.epochs decides the length");
  carry(t, "train.seed");
  // axolotl also takes ways of offloading the blocks' inputs here.
  const char* checkpointing = names_for("memory.recompute");
  if (const auto recomputes = t.word(checkpointing).starts_with("offload") ? true : t.is_on(checkpointing)) {
    t.set("memory.recompute", *recomputes ? "full" : "none", checkpointing);
  }
  translate_fsdp(t, ranks);
  if (const auto seconds = t.number("--ddp_timeout")) {
    t.set("parallel.timeout", spell_number(*seconds) + "s", "--ddp_timeout");
  }
  t.not_needed("--deepspeed --lr_scheduler_kwargs", "it is empty");
}

void translate_run_clm(Translation& t, std::optional<int> ranks) {
  t.tool = "run_clm.py";
  carry(t, "output");
  translate_model(t);
  translate_training_arguments(t, ranks);
  translate_course(t);
  for (const Verdicts& row : verdicts) t.judge(row);
}

}  // namespace trainer
