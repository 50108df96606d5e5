#include <algorithm>
#include <array>

#include "base/format.h"
#include "config/spelling.h"
#include "importers/equivalents.h"

namespace trainer {
namespace {

// The keys of axolotl 0.21 that are not Transformers'. Those with values make a difference unless they have one of
// them.
// clang-format off
constexpr auto verdicts = std::to_array<Verdicts>({
    {"*wandb*", "metrics go to TensorBoard's event files, which W&B can read", "false disabled"},
    {"*mlflow* *comet* *trackio* *otel_metrics*", "metrics go to metrics.jsonl and TensorBoard", "false"},
    {"load_in_8bit gptq qat.* quantization.* model_quantization_config* use_onebitllms peft.*",
     "frozen weights are stored as they come, or in NF4 with lora.base: nf4", "false"},
    {"train_on_inputs", "the loss counts completions and the assistant's turns; data.completion alone learns all of a text", "false"},
    {"completion_only_loss assistant_only_loss", "the loss counts completions and the assistant's turns", "true"},
    {"special_tokens.* added_tokens_overrides.*", "the tokenizer's special tokens stay; exports stop at each end of turn", ""},
    {"default_system_message", "a row's system field, or the chat template's default, is the system message", ""},
    {"unfrozen_parameters", "write its patterns as globs in train.unfreeze, with train.freeze: [\"*\"]", ""},
    {"peft_use_dora peft_use_rslora peft_layers_* peft_layer_replication lora_*_pattern* lora_target_parameters relora* "
     "jagged_restart_* mixlora_* lisa_*", "adapters are plain LoRA, of one rank", "false"},
    {"peft_init_lora_weights", "adapters start as PEFT's do by default", "true"},
    {"loraplus_* embedding_lr* lr_groups", "all parameters have one learning rate", ""},
    {"lr_quadratic_warmup cosine_constant_lr_ratio lr_div_factor", "the schedules are constant, linear and cosine, after a linear warm-up", "false"},
    {"adam_beta3 adam_epsilon2 dion_* qgalore_*", "the optimizers are plain AdamW and SGD", ""},
    {"dpo_loss_type", "DPO has its sigmoid loss", "sigmoid"},
    {"dpo_use_weighting dpo_label_smoothing dpo_ld_alpha dpo_loss_weights dpo_norm_loss rpo_alpha", "DPO has its plain loss", "false"},
    {"max_prompt_len", "a pair keeps its whole prompt", ""},
    {"precompute_ref_log_probs dpo_padding_free dpo_use_logits_to_keep", "the reference scores all pairs before the first step"},
    {"trl.* vllm.* ebft.* reward_model process_reward_model use_eaft use_dft diffusion_lm.* kto_* simpo_* cpo_*",
     "that objective is not trained here", "false"},
    {"excess_length_strategy", "an example that is too long is truncated", "truncate"},
    {"dataset_exact_deduplication min_sample_len dataset_shard_*", "every row is trained on; filter the files first", "false"},
    {"shuffle_merged_datasets", "data.shuffle permutes all sequences together", "true"},
    {"eval_sequence_len", "validation has data.sequence_length too", ""},
    {"reinit_weights", "write model.init: random", "false"},
    {"overrides_of_model_* model_config.* model_kwargs.* base_model_config", "a model is read with its own config.json", ""},
    {"do_bench_eval bench_* do_causal_lm_eval eval_causal_lm_metrics lm_eval_*", "run lm-evaluation-harness on the result", "false"},
    {"generate_samples generation_* num_generation_samples eval_table_size eval_max_new_tokens",
     "report.prompts are completed at each evaluation", "false 0"},
    {"plugins", "no plugin is loaded; those that only bring kernels are not needed", ""},
    {"*_attention flash_* flex_attn_* sdpa_varlen *_kernel use_kernels liger_* *cross_entropy* tiled_mlp* unsloth_* "
     "experts_implementation torch_compile_* deepcompile heads_k_stride ring_attn_func fp8_* fp32_norm*",
     "the kernels are the trainer's own"},
    {"sample_packing_* eval_sample_packing pad_to_* multipack_real_batches batch_flattening pretrain_multipack_* "
     "streaming_multipack_* padding_free", "sequences are never padded"},
    {"dataset_processes dataset_num_proc dataset_keep_in_memory skip_prepare_dataset num_dataset_shards_to_save "
     "shuffle_before_merging_datasets preprocess_iterable", "the token cache serves the data"},
    {"--model_type type_of_model tokenizer_type tokenizer_use_fast tokenizer_legacy tokenizer_save_jinja_files "
     "is_*_derived_model lora_fan_in_fan_out strict", "config.json and the tokenizer's files say it"},
    {"*activation_offloading layer_offloading activation_checkpointing* selective_checkpointing* gc_* device_map max_memory* "
     "gpu_memory_limit lora_on_cpu qlora_sharded_model_loading embeddings_skip_upcast bnb_config_kwargs.* "
     "resize_token_embeddings_to_32x --gradient_checkpointing_kwargs.*", "memory is planned"},
    {"ddp world_size device use_ray ray_* resources_per_worker* dp_replicate_size fsdp_version fsdp_final_state_dict_type",
     "trainer launch or mpirun starts the ranks"},
    {"eval_batch_size", "evaluation measures the loss, with the layout of training"},
    {"use_tensorboard include_tkps profiler_*", "every step is logged, to metrics.jsonl and for TensorBoard"},
    {"loss_watchdog_*", "a run that diverges is ended"},
    {"auto_resume_from_checkpoints save_first_step dynamic_checkpoint.*", "the same command resumes a run, and a signal saves it"},
    {"hf_use_auth_token", "HF_TOKEN and HF_HOME are read from the environment"},
    {"merge_lora merge_method", "trainer export --merge merges an adapter"}});
// clang-format on

void add_setting(Translation& t, const std::string& name, const std::string& written, const Yaml& value,
                 const std::string& source) {
  const auto is_map = [](const Yaml& item) { return item.kind == Yaml::Kind::map; };
  const bool lists_data = value.kind == Yaml::Kind::list && (name.ends_with("datasets") || name.ends_with("dataset"));
  if (value.items.empty() || !(is_map(value) || (lists_data && std::ranges::all_of(value.items, is_map)))) {
    return t.add(name, written, value, format_text("{}:{}", source, value.line));
  }
  for (size_t i = 0; i < value.items.size(); ++i) {
    const std::string part = "." + (lists_data ? std::to_string(i) : value.items[i].key);
    add_setting(t, name + part, written + part, value.items[i], source);
  }
}

void translate_precision(Translation& t) {
  const bool is_auto = t.word("--bf16", "auto") == "auto";
  const auto is_on = [&](const char* name) { return t.is_on(name) == true; };
  const char* precision = is_on("fp8")                                                                         ? "fp8"
                          : (!is_auto && (t.word("--bf16") == "full" || is_on("--bf16"))) || is_on("bfloat16") ? "bf16"
                          : is_on("--fp16") || is_on("float16")                                                ? "fp16"
                          : is_auto                                                                            ? "auto"
                                                                                                               : "fp32";
  t.set("train.precision", precision, names_for("train.precision"));
}

void translate_targets(Translation& t) {
  const bool all = t.is_on("lora_target_linear") == true;
  if (!all) t.not_needed("lora_target_linear", "it is off");
  if (!all && !t.has_any("*target_modules") && !t.has_any("lora_model_dir")) {
    t.unsupported_default("lora_target_modules", "null", "PEFT then chooses a few modules, and this config adapts all");
  }
  if (!all) return t.copy("lora.targets", "lora_target_modules target_modules");
  const Yaml* named = t.find("lora_target_modules");
  if (named != nullptr &&
      (yaml_line(*named).find("emb") != std::string::npos || yaml_line(*named).find("lm_head") != std::string::npos)) {
    t.unsupported("lora_target_modules", "all-linear leaves out the embedding and the head; list every module instead");
  }
  t.set("lora.targets", "all-linear", names_for("lora.targets"));
}

void translate_adapter(Translation& t) {
  const std::string adapter = t.word("adapter");
  if (adapter != "lora" && adapter != "qlora") {
    t.unsupported("adapter", "the adapters are lora and qlora");
    t.only("load_in_4bit", "false", "only an adapter's base is stored in NF4");
    return t.not_needed("lora_* peft_*", "there is no adapter");
  }
  t.set("lora.base", adapter == "qlora" || t.is_on("load_in_4bit") == true ? "nf4" : "native", "adapter load_in_4bit");
  for (const char* key : {"lora.rank", "lora.alpha", "lora.dropout"}) carry(t, key);
  translate_targets(t);
  const std::string saved = t.first_of(names_for("train.unfreeze"));
  if (saved.empty()) return;
  Yaml globs =
      t.find(saved)->items.empty() ? Yaml{.kind = Yaml::Kind::list, .items = {*t.find(saved)}} : *t.find(saved);
  for (Yaml& module : globs.items) module.text = "*" + module.text + ".*";
  t.set("train.unfreeze", globs, saved);
}

/// Where axolotl is given no strategy, a number of steps or of times an epoch implies one.
void translate_frequency(Translation& t, const std::string& key, const std::string& what, const char* otherwise) {
  const std::string strategy = t.first_of(format_text("--{0}_strategy --{0}uation_strategy", what));
  const std::string steps = format_text("--{}_steps", what);
  if (t.word(strategy) == "no" && (what == "eval" || !t.has_any(steps + " saves_per_epoch"))) {
    if (what == "save") t.set(key, "never", strategy);
  } else if (const auto times = t.count(what + "s_per_epoch")) {
    t.set(key, spell_number(1 / static_cast<double>(*times)) + " epochs", what + "s_per_epoch");
  } else if (t.has_any(steps) || !strategy.empty()) {
    translate_interval(t, key, t.has_any(steps) ? "" : strategy, steps);
  } else if (*otherwise != '\0') {
    t.set(key, otherwise, "");
  }
  t.not_needed(names_for(key), "the other settings decide the interval");
}

void translate_schedule(Translation& t) {
  if (!t.has_any("--lr_scheduler_type")) t.set("optimizer.schedule", "cosine", "");
  if (t.word("--lr_scheduler_type") != "constant" && !t.has_any(names_for("optimizer.warmup"))) {
    t.set("optimizer.warmup", "0.03", "", "there it is at most 100 steps");
  }
  const OptimizerConfig optimizer = t.config().optimizer;
  if (const auto ratio = t.number("cosine_min_lr_ratio"); ratio && optimizer.schedule == Schedule::cosine) {
    t.set("optimizer.min_lr", format_text("{:.12g}", *ratio * optimizer.lr), "cosine_min_lr_ratio");
  }
  t.not_needed("cosine_min_lr_ratio", "the schedule is not cosine");
}

void translate_model(Translation& t) {
  t.has_any("adapter") ? carry(t, "model.path") : t.copy("model.path", "base_model");
  if (t.has_any("base_model_config") && t.text("base_model_config") == t.text("base_model")) {
    t.not_needed("base_model_config", "it is base_model");
  }
  if (t.has_any("adapter") && t.has_any("lora_model_dir")) {
    t.not_needed(names_for("model.revision"), "the adapter names its base");
  } else {
    carry(t, "model.revision");
  }
  carry(t, "model.tokenizer");
  carry(t, "model.router_loss");
  t.copy_map("model.rope_scaling", "*model_config.rope_scaling");
  Yaml tokens{.kind = Yaml::Kind::list};
  for (const std::string& name : words_of(names_for("model.add_tokens"))) {
    if (const Yaml* list = t.find(name))
      tokens.items.insert(tokens.items.end(), list->items.begin(), list->items.end());
  }
  if (!tokens.items.empty()) t.set("model.add_tokens", tokens, names_for("model.add_tokens"));
}

void translate_preference(Translation& t) {
  const std::string loss = t.word("rl");
  if (loss != "dpo" && loss != "orpo") return t.only("rl", "false", "the preference losses are dpo and orpo");
  t.set("preference.loss", loss, "rl");
  carry(t, "preference.beta");
  if (const Yaml* type = t.find("dpo_loss_type"); type != nullptr && yaml_line(*type) == "[sigmoid]") {
    t.not_needed("dpo_loss_type", "it is so here already");
  }
}

void translate_layout(Translation& t) {
  for (const char* key : {"parallel.tensor", "parallel.context", "parallel.expert"}) carry(t, key);
  if (t.count("dp_shard_size") > 1 && t.count("dp_replicate_size") > 1) carry(t, "parallel.shard_group");
  t.not_needed("dp_shard_size", "all data-parallel ranks share one copy");
}

}  // namespace

std::span<const Verdicts> axolotl_verdicts() { return verdicts; }

bool is_axolotl_config(const Yaml& root) {
  return std::ranges::any_of(root.items, [](const Yaml& item) {
    return std::ranges::count(words_of("base_model datasets pretraining_dataset sequence_len"), item.key) > 0;
  });
}

std::string axolotl_name(const std::string& key) {
  if (key == "optimizer") return "--optim";
  if (key == "lr_scheduler") return "--lr_scheduler_type";
  if (key == "micro_batch_size") return "--per_device_train_batch_size";
  static const std::vector<std::string> flags = run_clm_flags();
  return std::ranges::count(flags, "--" + key) > 0 ? "--" + key : key;
}

void add_axolotl_settings(Translation& t, const Yaml& root, const std::string& source) {
  for (const Yaml& item : root.items) {
    if (item.key == "deepspeed" && !item.items.empty()) {
      t.add_all(item, source);
    } else if (item.key == "pretraining_dataset" && !item.text.empty()) {
      add_setting(t, "pretraining_dataset.0.path", item.key, item, source);
    } else {
      add_setting(t, axolotl_name(item.key), item.key, item, source);
    }
  }
}

void translate_axolotl(Translation& t, std::optional<int> ranks) {
  t.tool = "axolotl";
  translate_adapter(t);
  translate_model(t);
  translate_preference(t);
  translate_precision(t);
  translate_training_arguments(t, ranks);
  carry(t, "output", "model-out");
  translate_schedule(t);
  translate_layout(t);

  const bool validates = translate_axolotl_data(t);
  translate_frequency(t, "checkpoint.every", "save", "epoch");
  carry(t, "checkpoint.keep", "4");
  if (validates) translate_frequency(t, "train.eval_every", "eval", "");
  t.not_needed(names_for("train.eval_every"), "there is no validation data");
  translate_best_result(t);

  // The table refuses the neighbours of these.
  t.not_needed("special_tokens.pad_token", "sequences are never padded");
  for (const char* key : {"model.add_tokens", "model.rope_scaling", "model.router_loss", "preference.beta"}) {
    t.not_needed(names_for(key), "it has no effect in this config");
  }
  for (const Verdicts& row : verdicts) t.judge(row);
  for (const Verdicts& row : run_clm_verdicts()) t.judge(row);
}

}  // namespace trainer
