#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace trainer {

enum class Norm { layer, rms };
enum class Activation { gelu_tanh, gelu_erf, swiglu };

enum class Residual {
  serial,         ///< h = x + attention(norm1 x); y = h + mlp(norm2 h)
  parallel,       ///< y = x + attention(norm1 x) + mlp(norm2 x)
  parallel_tied,  ///< y = x + attention(norm1 x) + mlp(norm1 x)
};

enum class Positions { learned, rotary_halves, rotary_pairs };

/// How a family's files hold Q, K and V.
enum class QkvLayout {
  separate,
  stacked,      ///< one tensor: all of Q, then K, then V
  interleaved,  ///< one tensor: [heads, 3, head size]
};

/// A family's Hugging Face module names. Append ".weight" or ".bias" for a tensor. Names from `norm1` on are relative
/// to `blocks` + "." + the block's number + ".". A module that the family lacks has an empty name.
struct ModuleNames {
  std::string embedding, positions, final_norm, head, blocks;
  std::string norm1, norm2;
  std::string query, key, value;  ///< the same name three times where they are one tensor
  std::string query_norm, key_norm, attention_out;
  std::string gate, up, down;
};

/// The one decoder: a family's choices, and a model's sizes.
struct Architecture {
  std::string family;  ///< gptj, neox, gpt2, llama, mistral, qwen2 or qwen3
  ModuleNames names;
  QkvLayout qkv_layout = QkvLayout::separate;
  bool stores_input_major = false;  ///< the blocks' projections are stored as [in, out]

  int64_t layers = 0;
  int64_t hidden = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t mlp = 0;
  int64_t vocabulary = 0;
  int64_t context = 0;

  Norm norm = Norm::layer;  ///< a layer norm has a bias, an RMS norm has none
  double norm_eps = 1e-5;
  Residual residual = Residual::serial;
  Activation activation = Activation::gelu_tanh;
  Positions positions = Positions::learned;
  std::vector<float> rotary_frequencies;  ///< radians a position, scaling applied; one per rotated pair of a head
  std::vector<int64_t> windows;           ///< per block, the most keys a query sees, itself included; 0: all
  bool qk_norm = false;                   ///< an RMS norm over each head of Q and of K, before the rotation

  bool qkv_bias = false;
  bool attention_out_bias = false;
  bool mlp_bias = false;
  bool head_bias = false;
  bool tied = false;

  double init_std = 0.02;
};

}  // namespace trainer
