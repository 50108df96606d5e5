#include "importers/equivalents.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "importers/import.h"

namespace trainer {
namespace {

// clang-format off
constexpr auto table = std::to_array<Equivalent>({
    {"output", "--output_dir"},
    {"device", "--use_cpu --no_cuda", "cpu"},
    {"model.path", "lora_model_dir --model_name_or_path base_model"},
    {"model.revision", "--model_revision revision_of_model"},
    {"model.init", "--config_name", "random"},
    {"model.tokenizer", "--tokenizer_name tokenizer_config"},
    {"model.add_tokens", "tokens special_tokens.additional_special_tokens additional_special_tokens"},
    {"model.rope_scaling", "*model_config.rope_scaling.* rope_parameters"},
    {"model.router_loss", "*model_config.router_aux_loss_coef router_aux_loss_coef"},
    {"data.train", "--dataset_name --dataset_config_name --train_file datasets pretraining_dataset train_dataset data_files"},
    {"data.validation", "--validation_file --validation_split_percentage --do_eval test_datasets val_set_size eval_dataset"},
    {"data.sequence_length", "--block_size sequence_len max_seq_length max_length"},
    {"data.text_field", "field text_column dataset_text_field"},
    {"data.chat", "chat_template chat_template_jinja chat_template_path"},
    {"data.chat_variables", "chat_template_kwargs*"},
    {"data.messages_field", "field_messages"},
    {"data.packing", "sample_packing", "documents"},
    {"data.shuffle", "--train_sampling_strategy curriculum_sampling"},
    {"data.max_sequences", "--max_train_samples"},
    {"data.cache", "dataset_prepared_path"},
    {"train.epochs", "--num_train_epochs num_epochs"},
    {"train.steps", "--max_steps"},
    {"train.batch_size", "--gradient_accumulation_steps"},
    {"train.micro_batch_size", "--per_device_train_batch_size --per_gpu_train_batch_size"},
    {"train.precision", "--bf16 --fp16 --dtype --torch_dtype fp8 bfloat16 float16 float32"},
    {"train.clip_norm", "--max_grad_norm"},
    {"train.seed", "--seed"},
    {"train.unfreeze", "lora_modules_to_save modules_to_save"},
    {"train.eval_every", "--eval_steps --eval_strategy --evaluation_strategy evals_per_epoch"},
    {"train.result", "--load_best_model_at_end", "best"},
    {"train.patience", "early_stopping_patience"},
    {"optimizer.name", "--optim"},
    {"optimizer.lr", "--learning_rate"},
    {"optimizer.betas", "--adam_beta1 --adam_beta2"},
    {"optimizer.eps", "--adam_epsilon"},
    {"optimizer.weight_decay", "--weight_decay"},
    {"optimizer.schedule", "--lr_scheduler_type"},
    {"optimizer.min_lr", "--lr_scheduler_kwargs cosine_min_lr_ratio"},
    {"optimizer.warmup", "--warmup_steps --warmup_ratio"},
    {"parallel.sharding", "--fsdp --fsdp_config --deepspeed"},
    {"parallel.shard_group", "dp_shard_size"},
    {"parallel.unit", "--fsdp_min_num_params --fsdp_transformer_layer_cls_to_wrap"},
    {"parallel.tensor", "tensor_parallel_size"},
    {"parallel.context", "context_parallel_size sequence_parallel_degree"},
    {"parallel.expert", "expert_parallel_size"},
    {"parallel.timeout", "--ddp_timeout"},
    {"memory.recompute", "--gradient_checkpointing", "full"},
    {"checkpoint.every", "--save_steps --save_strategy saves_per_epoch"},
    {"checkpoint.keep", "--save_total_limit"},
    {"lora", "adapter use_peft peft_config", "{}"},
    {"lora.rank", "lora_r r"},
    {"lora.alpha", "lora_alpha"},
    {"lora.dropout", "lora_dropout"},
    {"lora.targets", "lora_target_linear lora_target_modules target_modules"},
    {"lora.base", "load_in_4bit", "nf4"},
    {"preference.loss", "rl loss_type"},
    {"preference.beta", "trl.beta rl_beta dpo_beta orpo_alpha"}});
// clang-format on

bool is_among(const std::string& name, const char* globs) {
  return std::ranges::any_of(words_of(globs),
                             [&](const std::string& glob) { return fnmatch(glob.c_str(), name.c_str(), 0) == 0; });
}

}  // namespace

std::span<const Equivalent> equivalents() { return table; }

const char* names_for(std::string_view key) {
  const auto* row = std::ranges::find(table, key, &Equivalent::key);
  ensure(row != table.end(), "a key that is imported has a row of names");
  return row->names;
}

void carry(Translation& translation, const std::string& key, const std::string& otherwise) {
  translation.copy(key, names_for(key), otherwise);
}

std::string answer_to(const std::string& foreign_key) {
  const std::string name = axolotl_name(foreign_key);
  for (const Equivalent& row : table) {
    if (!is_among(name, row.names)) continue;
    return format_text("did you mean {}{}{}?", row.key, *row.value == '\0' ? "" : ": ", row.value);
  }
  for (const std::span<const Verdicts> verdicts : {axolotl_verdicts(), run_clm_verdicts()}) {
    for (const Verdicts& row : verdicts) {
      if (is_among(name, row.names)) return format_text("there is no such setting here: {}", row.reason);
    }
  }
  return "";
}

}  // namespace trainer
