// Shows the Python tests what lib/model makes of config files. Prints one JSON object an argument.
//   description_probe model FILE...       the description, and its export with 8 more tokens, bf16 and dropout 0.25
//   description_probe new FAMILY...       the same for a new model
//   description_probe adapter CONFIG FILE...   the adapter, exported again for the model of CONFIG
#include <iostream>
#include <nlohmann/json.hpp>

#include "families/adapter_config.h"
#include "families/description.h"
#include "support/probe.h"

namespace trainer {
namespace {

using nlohmann::json;

json show(ModelDescription description) {
  const Architecture& a = description.architecture;
  const ModuleNames& n = a.names;
  json shown;
  shown["outer"] = {n.embedding, n.positions, n.final_norm, n.head, n.blocks};
  shown["inner"] = {n.norm1,    n.norm2,         n.query, n.key, n.value, n.query_norm,
                    n.key_norm, n.attention_out, n.gate,  n.up,  n.down};
  shown["sizes"] = {a.layers, a.hidden, a.heads, a.kv_heads, a.head_size, a.mlp, a.vocabulary, a.context};
  shown["biases"] = {a.norm == Norm::layer, a.qkv_bias, a.attention_out_bias, a.mlp_bias, a.head_bias};
  shown["fused"] = n.query == n.key;
  shown["input_major"] = a.stores_input_major;
  shown["qk_norm"] = a.qk_norm != QkNorm::none;
  shown["tied"] = a.tied;
  shown["activation"] = a.activation;
  shown["residual"] = a.residual;
  shown["norm_eps"] = a.norm_eps;
  shown["init_std"] = a.init_std;
  shown["frequencies"] = a.rotaries.empty() ? std::vector<float>{} : a.rotaries[0].frequencies;
  for (const Block& block : a.blocks) shown["windows"].push_back(block.window);
  for (const Block& block : a.blocks)
    shown["rotaries"].push_back(block.rotary < 0 ? std::vector<float>{} : a.rotaries[block.rotary].frequencies);
  shown["scales"] = {a.embedding_scale, a.query_scale, a.residual_scale, a.logit_scale, a.score_cap, a.logit_cap};
  shown["eos"] = description.eos_tokens;
  shown["has_dropout"] = description.has_dropout;
  shown["config"] = description.config_json;
  description.architecture.vocabulary += 8;
  shown["exported"] = exported_config(description, DType::bf16, 0.25);
  return shown;
}

void run(const std::vector<std::string>& arguments) {
  const std::string& mode = arguments.at(0);
  for (const std::string& argument : std::span(arguments).subspan(mode == "adapter" ? 2 : 1)) {
    if (mode == "model") {
      std::cout << show(read_description(argument)) << '\n';
    } else if (mode == "new") {
      std::cout << show(describe_new_model({.family = argument, .layers = 2, .hidden = 98, .heads = 7}, 50, 49))
                << '\n';
    } else {
      std::cout << exported_adapter_config(read_adapter_config(argument), read_description(arguments[1]).architecture);
    }
  }
}

}  // namespace
}  // namespace trainer

int main(int count, char** arguments) { return trainer::test::probe_main(count, arguments, trainer::run); }
