#include "families/families.h"

#include <algorithm>
#include <array>

namespace trainer {
namespace {

// clang-format off
const ConfigKeys gpt_keys{
    .layers = "n_layer", .hidden = "n_embd", .heads = "n_head", .mlp = "n_inner", .context = "n_positions",
    .activation = "activation_function", .norm_eps = "layer_norm_epsilon",
    .attention_dropout = "attn_pdrop", .dropouts = {"embd_pdrop", "resid_pdrop"}};

Family gptj() {
  Family row{
      .model_type = "gptj", .model_class = "GPTJForCausalLM",
      .defaults = {
          .family = "gptj",
          .names = {.embedding = "transformer.wte", .final_norm = "transformer.ln_f", .head = "lm_head",
                    .blocks = "transformer.h", .norm1 = "ln_1",
                    .query = "attn.q_proj", .key = "attn.k_proj", .value = "attn.v_proj",
                    .attention_out = "attn.out_proj", .up = "mlp.fc_in", .down = "mlp.fc_out"},
          .layers = 28, .hidden = 4096, .heads = 16, .vocabulary = 50400, .context = 2048,
          .residual = Residual::parallel_tied, .positions = Positions::rotary_pairs,
          .mlp_bias = true, .head_bias = true},
      .keys = gpt_keys, .default_eos = 50256};
  row.keys.rotary_width = "rotary_dim";
  return row;
}

Family gpt2() {
  return {
      .model_type = "gpt2", .model_class = "GPT2LMHeadModel",
      .defaults = {
          .family = "gpt2",
          .names = {.embedding = "transformer.wte", .positions = "transformer.wpe", .final_norm = "transformer.ln_f",
                    .head = "lm_head", .blocks = "transformer.h", .norm1 = "ln_1", .norm2 = "ln_2",
                    .query = "attn.c_attn", .key = "attn.c_attn", .value = "attn.c_attn",
                    .attention_out = "attn.c_proj", .up = "mlp.c_fc", .down = "mlp.c_proj"},
          .qkv_layout = QkvLayout::stacked, .stores_input_major = true,
          .layers = 12, .hidden = 768, .heads = 12, .vocabulary = 50257, .context = 1024,
          .qkv_bias = true, .attention_out_bias = true, .mlp_bias = true, .tied = true},
      .keys = gpt_keys, .default_eos = 50256, .default_dropout = 0.1};
}

Family neox() {
  const std::string qkv = "attention.query_key_value";
  return {
      .model_type = "gpt_neox", .model_class = "GPTNeoXForCausalLM",
      .defaults = {
          .family = "neox",
          .names = {.embedding = "gpt_neox.embed_in", .final_norm = "gpt_neox.final_layer_norm", .head = "embed_out",
                    .blocks = "gpt_neox.layers", .norm1 = "input_layernorm", .norm2 = "post_attention_layernorm",
                    .query = qkv, .key = qkv, .value = qkv, .attention_out = "attention.dense",
                    .up = "mlp.dense_h_to_4h", .down = "mlp.dense_4h_to_h"},
          .qkv_layout = QkvLayout::interleaved,
          .layers = 44, .hidden = 6144, .heads = 64, .mlp = 24576, .vocabulary = 50432, .context = 2048,
          .residual = Residual::parallel, .activation = Activation::gelu_erf, .positions = Positions::rotary_halves,
          .qkv_bias = true, .attention_out_bias = true, .mlp_bias = true},
      .keys = {.norm_eps = "layer_norm_eps", .attention_bias = "attention_bias",
               .parallel_residual = "use_parallel_residual",
               .rotary_base = "rotary_emb_base", .rotary_fraction = "rotary_pct", .dropouts = {"hidden_dropout"}},
      .default_eos = 2};
}

Family llama() {
  return {
      .model_type = "llama", .model_class = "LlamaForCausalLM",
      .defaults = {
          .family = "llama",
          .names = {.embedding = "model.embed_tokens", .final_norm = "model.norm", .head = "lm_head",
                    .blocks = "model.layers", .norm1 = "input_layernorm", .norm2 = "post_attention_layernorm",
                    .query = "self_attn.q_proj", .key = "self_attn.k_proj", .value = "self_attn.v_proj",
                    .attention_out = "self_attn.o_proj",
                    .gate = "mlp.gate_proj", .up = "mlp.up_proj", .down = "mlp.down_proj"},
          .layers = 32, .hidden = 4096, .heads = 32, .mlp = 11008, .vocabulary = 32000, .context = 2048,
          .norm = Norm::rms, .norm_eps = 1e-6, .activation = Activation::swiglu, .positions = Positions::rotary_halves},
      .keys = {.norm_eps = "rms_norm_eps", .kv_heads = "num_key_value_heads", .head_size = "head_dim",
               .attention_bias = "attention_bias", .mlp_bias = "mlp_bias", .rotary_base = "rope_theta"},
      .default_eos = 2};
}
// clang-format on

/// Llama under another name, without its switches for biases.
Family like_llama(const std::string& name, const std::string& model_class, Windows windows) {
  Family row = llama();
  row.defaults.family = row.model_type = name;
  row.model_class = model_class;
  row.keys.attention_bias = row.keys.mlp_bias = "";
  row.windows = windows;
  return row;
}

Family mistral() {
  Family row = like_llama("mistral", "MistralForCausalLM", Windows::every_layer);
  row.defaults.kv_heads = 8;
  row.defaults.mlp = 14336;
  row.defaults.context = 131072;
  return row;
}

Family qwen(const std::string& name, const std::string& model_class) {
  Family row = like_llama(name, model_class, Windows::later_layers);
  row.defaults.kv_heads = 32;
  row.defaults.mlp = 22016;
  row.defaults.vocabulary = 151936;
  row.defaults.context = 32768;
  row.default_eos.reset();
  return row;
}

Family qwen2() {
  Family row = qwen("qwen2", "Qwen2ForCausalLM");
  row.defaults.qkv_bias = true;
  return row;
}

Family qwen3() {
  Family row = qwen("qwen3", "Qwen3ForCausalLM");
  row.defaults.head_size = 128;
  row.defaults.qk_norm = true;
  row.defaults.names.query_norm = "self_attn.q_norm";
  row.defaults.names.key_norm = "self_attn.k_norm";
  row.keys.attention_bias = "attention_bias";
  return row;
}

}  // namespace

std::span<const Family> families() {
  static const std::array table{gptj(), neox(), gpt2(), llama(), mistral(), qwen2(), qwen3()};
  return table;
}

const Family* find_family(std::string_view name) {
  const auto found = std::ranges::find_if(families(), [&](const Family& row) { return row.defaults.family == name; });
  return found == families().end() ? nullptr : &*found;
}

}  // namespace trainer
