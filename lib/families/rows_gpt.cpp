// The families with layer norms and an MLP that is not gated.

#include "families/rows.h"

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
          .stores_input_major = true,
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
                    .up = "mlp.dense_h_to_4h", .down = "mlp.dense_4h_to_h",
                    .aliases = {{"embed_out.", "lm_head."}}},
          .fused_qkv = {.groups = FusedQkv::one_a_key_head},
          .layers = 44, .hidden = 6144, .heads = 64, .mlp = 24576, .vocabulary = 50432, .context = 2048,
          .residual = Residual::parallel, .activation = Activation::gelu_erf, .positions = Positions::rotary_halves,
          .qkv_bias = true, .attention_out_bias = true, .mlp_bias = true},
      .keys = {.norm_eps = "layer_norm_eps", .attention_bias = "attention_bias",
               .parallel_residual = "use_parallel_residual",
               .rotary_base = "rotary_emb_base", .rotary_fraction = "rotary_pct", .dropouts = {"hidden_dropout"}},
      .default_eos = 2};
}

void read_falcon_keys(const JsonConfig& config, Architecture& model) {
  const bool grouped = config.flag("new_decoder_architecture") == true;
  const int64_t norms = config.integer("num_ln_in_parallel_attn", 1, 2).value_or(grouped ? 2 : 1);
  const bool parallel = model.residual != Residual::serial;
  if (grouped && !parallel) config.refuse("parallel_attn", "but new_decoder_architecture needs it");
  if (!grouped && parallel && norms == 2)
    config.refuse("num_ln_in_parallel_attn", "which needs new_decoder_architecture");
  if (!grouped && config.flag("multi_query") != false) {
    model.kv_heads = 1;
  } else if (!grouped && model.kv_heads != model.heads) {
    config.refuse("num_kv_heads", "which needs new_decoder_architecture");
  }
  if (!parallel || norms == 1) return;
  model.residual = Residual::parallel;
  model.names.norm1 = "ln_attn";
  model.names.norm2 = "ln_mlp";
}

Family falcon() {
  const std::string qkv = "self_attention.query_key_value";
  return {
      .model_type = "falcon", .model_class = "FalconForCausalLM",
      .defaults = {
          .family = "falcon",
          .names = {.embedding = "transformer.word_embeddings", .final_norm = "transformer.ln_f", .head = "lm_head",
                    .blocks = "transformer.h", .norm1 = "input_layernorm", .norm2 = "post_attention_layernorm",
                    .query = qkv, .key = qkv, .value = qkv, .attention_out = "self_attention.dense",
                    .up = "mlp.dense_h_to_4h", .down = "mlp.dense_4h_to_h"},
          .fused_qkv = {.groups = FusedQkv::one_a_key_head},
          .layers = 32, .hidden = 4544, .heads = 71, .vocabulary = 65024, .context = 2048,
          .residual = Residual::parallel_tied, .activation = Activation::gelu_erf,
          .positions = Positions::rotary_halves, .tied = true},
      .keys = {.mlp = "ffn_hidden_size", .activation = "activation", .norm_eps = "layer_norm_epsilon",
               .kv_heads = "num_kv_heads", .attention_bias = "bias", .mlp_bias = "bias",
               .parallel_residual = "parallel_attn", .rotary_base = "rope_theta", .dropouts = {"hidden_dropout"},
               .refused = {"alibi", "n_embed"}},
      .parallel_form = Residual::parallel_tied, .default_eos = 11, .published_with_code = true,
      .read_own_keys = read_falcon_keys,
      .set_own_keys = [](JsonConfig& config, int64_t) {
        config.set("multi_query", false);
        config.set("new_decoder_architecture", config.is_on("parallel_attn"));
      }};
}

Family phi() {
  return {
      .model_type = "phi", .model_class = "PhiForCausalLM",
      .defaults = {
          .family = "phi",
          .names = {.embedding = "model.embed_tokens", .final_norm = "model.final_layernorm", .head = "lm_head",
                    .blocks = "model.layers", .norm1 = "input_layernorm",
                    .query = "self_attn.q_proj", .key = "self_attn.k_proj", .value = "self_attn.v_proj",
                    .query_norm = "self_attn.q_layernorm", .key_norm = "self_attn.k_layernorm",
                    .attention_out = "self_attn.dense", .up = "mlp.fc1", .down = "mlp.fc2"},
          .layers = 24, .hidden = 2048, .heads = 32, .mlp = 8192, .vocabulary = 51200, .context = 2048,
          .residual = Residual::parallel_tied, .positions = Positions::rotary_halves, .qk_norm = QkNorm::per_head,
          .qkv_bias = true, .attention_out_bias = true, .mlp_bias = true, .head_bias = true},
      .keys = {.norm_eps = "layer_norm_eps", .kv_heads = "num_key_value_heads", .head_size = "head_dim",
               .qk_norm = "qk_layernorm", .rotary_base = "rope_theta", .rotary_fraction = "partial_rotary_factor",
               .dropouts = {"embd_pdrop", "resid_pdrop"}, .default_rotary_fraction = 0.5},
      .default_eos = 2, .published_with_code = true};
}

Family starcoder2() {
  return {
      .model_type = "starcoder2", .model_class = "Starcoder2ForCausalLM",
      .defaults = {
          .family = "starcoder2",
          .names = {.embedding = "model.embed_tokens", .final_norm = "model.norm", .head = "lm_head",
                    .blocks = "model.layers", .norm1 = "input_layernorm", .norm2 = "post_attention_layernorm",
                    .query = "self_attn.q_proj", .key = "self_attn.k_proj", .value = "self_attn.v_proj",
                    .attention_out = "self_attn.o_proj", .up = "mlp.c_fc", .down = "mlp.c_proj"},
          .layers = 30, .hidden = 3072, .heads = 24, .kv_heads = 2, .mlp = 12288, .vocabulary = 49152, .context = 4096,
          .positions = Positions::rotary_halves,
          .qkv_bias = true, .attention_out_bias = true, .mlp_bias = true, .tied = true, .init_std = 0.018042},
      .keys = {.norm_eps = "norm_epsilon", .kv_heads = "num_key_value_heads", .head_size = "head_dim",
               .attention_bias = "use_bias", .mlp_bias = "use_bias", .rotary_base = "rope_theta",
               .dropouts = {"embedding_dropout", "residual_dropout"}, .refused = {"layer_types"}},
      .windows = Windows::every_layer, .default_window = 0, .default_eos = 50256};
}
// clang-format on

Family codegen() {
  Family row = gptj();
  row.defaults.family = row.model_type = "codegen";
  row.model_class = "CodeGenForCausalLM";
  row.defaults.names.query = row.defaults.names.key = row.defaults.names.value = "attn.qkv_proj";
  row.defaults.fused_qkv = {.groups = 4, .values_before_keys = true};
  return row;
}

}  // namespace

std::vector<Family> gpt_rows() { return {gptj(), neox(), gpt2(), codegen(), falcon(), phi(), starcoder2()}; }

}  // namespace trainer
