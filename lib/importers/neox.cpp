#include <algorithm>
#include <array>
#include <cmath>

#include "base/error.h"
#include "base/sizes.h"
#include "config/spelling.h"
#include "importers/translation.h"

namespace trainer {
namespace {

// clang-format off
constexpr auto needless = std::to_array<Verdicts>({
    {"*_fusion attention_softmax_in_fp32 apply_query_key_layer_scaling fp16_lm_cross_entropy",
     "the kernels are fused, and sum in fp32"},
    {"output_layer_parallelism pipe_partition_method make_vocab_size_divisible_by sequence_parallel",
     "the planner divides the model"},
    {"checkpoint_num_layers partition_activations synchronize_each_layer contiguous_checkpointing checkpoint_in_cpu "
     "deepspeed_activation_checkpointing", "recomputation is planned, block by block"},
    {"data_impl num_workers mmap_warmup use_shared_fs", "the token cache serves the data"},
    {"distributed_backend hostfile launcher deepspeed* num_nodes num_gpus master_addr master_port include exclude "
     "no_ssh_check comment account", "trainer launch starts the ranks"},
    {"log_* tensorboard_dir wandb_* profile* memory_profiling*",
     "every step is logged in the output folder, to metrics.jsonl and for TensorBoard"},
    {"eval_iters", "all of the validation data is evaluated"},
    {"loss_scale* min_scale hysteresis dynamic_loss_scale", "the loss scale adjusts itself"},
    {"finetune no_load_* no_save_* override_lr_scheduler use_checkpoint_lr_scheduler checkpoint_validation_*",
     "a run resumes from its own checkpoints, and starts afresh from model.path"}});

constexpr auto lacking = std::to_array<Verdicts>({
    {"init_method output_layer_init_method", "new weights are drawn as in Transformers", "normal"},
    {"init_method_std", "new weights have a deviation of 0.02", "0.02"},
    {"rotary_emb_base", "a new model has 10000; for another, give model.path a config.json", "10000"},
    {"layernorm_epsilon", "a new model has 1e-5; for another, give model.path a config.json", "1e-5"},
    {"attention_dropout", "attention probabilities are never dropped", "0"},
    {"gpt_j_tied", "each half of a block has its own norm; model.family: gptj shares one", "false"},
    {"eod_mask_loss", "the ends of documents are targets", "false"},
    {"use_wandb", "metrics go to metrics.jsonl and TensorBoard", "false"},
    {"use_bnb_optimizer use_mup weight_by_num_documents", "there is nothing like it here", "false"},
    {"checkpoint_scale", "checkpoints come at equal intervals", "linear"},
    {"extra_save_iters", "checkpoints come at equal intervals", ""},
    {"train_data_weights valid_data_weights test_data_weights", "the files are joined, not mixed by weight", ""},
    {"test_data_paths", "run trainer eval on them afterwards", ""},
    {"load", "GPT-NeoX's checkpoints are not read, so this config makes a new model. To fine-tune one, convert it to "
     "Hugging Face format and replace the model section with model.path", ""}});
// clang-format on

/// Whether every word in an attention_config names full attention.
bool is_dense(const Yaml& config) {
  const bool known = config.text.empty() || config.text == "global" || config.text == "flash";
  return (known || parse_number(config.text)) && std::ranges::all_of(config.items, is_dense);
}

/// A setting that is `otherwise` when absent, and that the family can follow only with one of `values`.
void expect(Translation& t, const std::string& name, const std::string& otherwise, std::string_view values,
            const std::string& reason) {
  t.only(name, values, reason);
  if (std::ranges::count(words_of(values), otherwise) == 0) t.unsupported_default(name, otherwise, reason);
}

/// The width of one of the MLP's matrices. Under swiglu, the stated width is that of all three together.
void translate_mlp(Translation& t) {
  const std::string stated = t.first_of("intermediate_size expansion_factor");
  const int64_t hidden = t.count("hidden_size").value_or(0);
  const bool is_old_llama = t.word("mlp_type") == "llama";
  const bool is_swiglu = t.word("activation") == "swiglu" && !is_old_llama;
  if (hidden == 0 || (stated.empty() && !is_old_llama && !is_swiglu && !t.has_any("mlp_multiple_of"))) return;
  const double factor = t.number("expansion_factor").value_or(is_old_llama ? 8.0 / 3 : 4);
  const double scaled = std::clamp(factor * static_cast<double>(hidden), 0.0, 1e12);
  int64_t width = t.count("intermediate_size").value_or(static_cast<int64_t>(scaled));
  if (is_swiglu) width /= 3;
  const int64_t multiple = t.count("mlp_multiple_of").value_or(is_old_llama && stated.empty() ? 256 : 1);
  t.set("model.mlp", std::to_string(round_up(width, multiple)), stated + " mlp_multiple_of");
}

void translate_llama(Translation& t) {
  const bool is_old = t.word("mlp_type") == "llama";
  const char* no_biases = "the llama family has no biases";
  t.copy("model.kv_heads", "num_kv_heads");
  expect(t, "norm", "layernorm", "rmsnorm te_rmsnorm", "the only family with a gated MLP has RMS norms");
  expect(t, "pos_emb", "learned", "rotary", "the only family with a gated MLP has rotary positions");
  expect(t, "activation", "gelu", is_old ? "silu swiglu" : "swiglu", "the gate's activation is SiLU");
  expect(t, "rms_norm_epsilon", "1e-8", "1e-6", "a new model has 1e-6; for another, give model.path a config.json");
  expect(t, "use_bias_in_attn_linear", "true", "false", no_biases);
  expect(t, "use_bias_in_mlp", is_old ? "false" : "true", "false", no_biases);
  t.not_needed("use_bias_in_norms", "RMS norms have none");
  t.only("use_*_bias", "false", no_biases);
  t.only("rotary_pct", "1", "the llama family rotates whole heads");
}

void translate_model(Translation& t) {
  if (t.find("attention_config") != nullptr && is_dense(*t.find("attention_config"))) {
    t.not_needed("attention_config", "attention is always fused");
  }
  t.unsupported("attention_config", "every block of a new model has full attention");
  if (!t.has_any("num_layers hidden_size num_attention_heads")) {
    return t.unsupported("max_position_embeddings rotary_pct no_weight_tying gpt_j_residual norm pos_emb activation",
                         "the model's size is not in the source");
  }
  const bool is_llama = t.word("activation") == "swiglu" || t.word("mlp_type") == "llama";
  const bool is_gpt2 = !is_llama && t.word("pos_emb", "learned") == "learned";
  t.set("model.family",
        is_llama  ? "llama"
        : is_gpt2 ? "gpt2"
                  : "neox",
        "pos_emb activation mlp_type",
        t.has_any("output_layer_init_method")
            ? ""
            : "new weights are drawn as in Transformers, not by the default output_layer_init_method, scaled_normal");
  for (const auto& [key, name] : {std::pair("model.layers", "num_layers"), std::pair("model.hidden", "hidden_size"),
                                  std::pair("model.heads", "num_attention_heads")}) {
    t.copy(key, name);
    t.require(key, "a number");
  }
  t.copy("model.context", "max_position_embeddings");
  t.copy("model.vocabulary", "padded_vocab_size");
  t.set("model.tied", t.is_on("no_weight_tying") == true ? "false" : "true", "no_weight_tying");
  translate_mlp(t);
  if (is_llama) {
    translate_llama(t);
  } else {
    t.only("norm", "layernorm te_layernorm", "the families without a gated MLP have layer norms");
    t.only("pos_emb", "learned rotary", "positions are learned or rotary");
    t.only("activation", "gelu", "the families without a gated MLP have GELU");
    t.only("use_bias_in_* use_*_bias", "true", "this family has biases");
    t.only("num_kv_heads", t.word("num_attention_heads"), "this family has no grouped-query attention");
    t.not_needed("rms_norm_epsilon", "this family has layer norms");
  }
  if (is_llama || is_gpt2) return t.only("gpt_j_residual", "false", "only the neox family has this choice");
  t.set("model.parallel_residual", t.is_on("gpt_j_residual") == true ? "true" : "false", "gpt_j_residual");
  const int64_t head = t.count("hidden_size").value_or(0) / t.count("num_attention_heads").value_or(1);
  const double rotated = static_cast<double>(head) * t.number("rotary_pct").value_or(1);
  t.set("model.rotary", spell_number(std::floor(rotated)), "rotary_pct");
}

void translate_tokenizer(Translation& t) {
  const std::string type = t.word("tokenizer_type", "gpt2bpetokenizer");
  const char* names = "tokenizer_type vocab_file merge_file";
  const std::string file = fs::path(t.text("vocab_file")).filename();
  if (type == "hfgpt2tokenizer" || (type == "gpt2bpetokenizer" && file.starts_with("gpt2"))) {
    t.set("model.tokenizer", "openai-community/gpt2", names);
  } else if (type != "hftokenizer" && type != "spmtokenizer") {
    t.unsupported(names, "model.tokenizer takes a tokenizer.json, or a folder with vocab.json and merges.txt");
  } else if (!file.empty()) {
    t.set("model.tokenizer", t.text("vocab_file"), "vocab_file");
  }
  t.not_needed(names, "the tokenizer's file tells its type");
  if (t.has_any("num_layers")) t.require("model.tokenizer", "the file, folder or hub id that made the data");
}

void translate_data(Translation& t) {
  t.copy("data.train", "train_data_paths data_path");
  t.copy("data.sequence_length", "seq_length");
  if (const Yaml* paths = t.find("train_data_paths"); paths != nullptr && paths->items.size() > 1) {
    t.unsupported_default("train_data_weights", "equal", "the files are joined, not mixed by weight");
  }
  if (t.has_any("train_data_paths valid_data_paths")) {
    t.copy("data.validation", "valid_data_paths");
    return t.not_needed("split", "the validation data has its own files");
  }
  std::string split = t.word("split", "969,30,1");
  std::ranges::replace_if(split, [](char c) { return c == ',' || c == '/'; }, ' ');
  std::vector<double> shares;
  for (const std::string& word : words_of(split)) shares.push_back(parse_number(word).value_or(-1));
  shares.resize(3);
  const double whole = shares[0] + shares[1] + shares[2];
  if (std::ranges::min(shares) < 0 || shares[0] == 0) return t.unsupported("split", "write it as 969,30,1");
  t.set("data.validation", spell_number(shares[1] / whole), "split",
        shares[2] > 0 ? "the test share is trained on" : "");
}

void translate_training(Translation& t) {
  t.copy("train.epochs", "train_epochs");
  t.copy("train.steps", "train_iters");
  t.copy("train.seed", "seed", "1234");
  t.copy("train.eval_every", "eval_interval", "1000");
  t.not_needed("clip_grad", "GPT-NeoX replaces it with gradient_clipping, which is 1 by default");
  t.copy("model.dropout", "hidden_dropout");
  const std::string precision = t.word("precision", "fp32");
  t.set("train.precision", precision == "bfloat16" ? "bf16" : precision, "precision");

  t.copy("optimizer.lr", "lr", "1e-3");
  t.copy("optimizer.weight_decay", "weight_decay", "0.1");
  t.copy("optimizer.min_lr", "min_lr");
  if (t.number("warmup") >= 1) {
    t.unsupported("warmup", "it is a share of the run there, and must be below 1");
  } else {
    t.copy("optimizer.warmup", "warmup", "0.01");
  }
  if (t.word("lr_decay_style") != "exponential") t.copy("optimizer.schedule", "lr_decay_style");
  t.only("lr_decay_style", "constant linear cosine", "the schedules are constant, linear and cosine");
  t.only("lr_decay_iters", t.word("train_iters"), "the schedule spans the whole run");

  if (t.word("checkpoint_scale") == "log") {
    t.unsupported("checkpoint_factor", "checkpoints come at equal intervals");
  } else {
    t.copy("checkpoint.every", "checkpoint_factor save_interval");
  }
  t.copy("checkpoint.keep", "keep_last_n_checkpoints");
}

}  // namespace

void translate_neox(Translation& t) {
  t.tool = "GPT-NeoX";
  t.copy("output", "save");
  translate_model(t);
  translate_tokenizer(t);
  translate_data(t);
  translate_training(t);
  t.copy("parallel.tensor", "model_parallel_size");
  if (t.number("pipe_parallel_size") != 0) t.copy("parallel.pipeline", "pipe_parallel_size");
  t.not_needed("pipe_parallel_size", "there is no pipeline");
  if (const auto recomputes = t.is_on("checkpoint_activations")) {
    t.set("memory.recompute", *recomputes ? "full" : "none", "checkpoint_activations");
  }
  for (const Verdicts& row : lacking) t.only(row.names, row.values, row.reason);
  for (const Verdicts& row : needless) t.not_needed(row.names, row.reason);
}

}  // namespace trainer
