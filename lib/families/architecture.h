#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "families/rotary.h"

namespace trainer {

enum class Norm {
  layer,         ///< with a bias
  rms,           ///< with none
  rms_plus_one,  ///< multiplies by 1 + weight
};

/// The norms of Q and K, before the rotation.
enum class QkNorm {
  none,
  per_head,     ///< over each head, with parameters that the heads share
  own_weights,  ///< over each head, with no bias and a weight of its own, in the module NAME.HEAD
  whole,        ///< over all heads together; an RMS norm
};

enum class Activation { gelu_tanh, gelu_erf, silu };

enum class Residual {
  serial,         ///< h = x + attention(norm1 x); y = h + mlp(norm2 h)
  parallel,       ///< y = x + attention(norm1 x) + mlp(norm2 x)
  parallel_tied,  ///< y = x + attention(norm1 x) + mlp(norm1 x)
};

enum class Positions { learned, rotary_halves, rotary_pairs };

/// Where Q, K and V are one tensor, its rows are equal groups, each with its share of Q, then of K, then of V.
struct FusedQkv {
  static constexpr int64_t one_a_key_head = 0;

  int64_t groups = 1;
  bool values_before_keys = false;
};

/// A family's Hugging Face module names. Append ".weight" or ".bias" for a tensor. Names from `norm1` to `down` are
/// relative to `blocks` + "." + the block's number + ".". A module that the family lacks has an empty name.
struct ModuleNames {
  std::string embedding, positions, final_norm, head, blocks;
  std::string norm1, norm2;                ///< of the inputs of attention and of the MLP
  std::string after_attention, after_mlp;  ///< norms of their outputs, in a serial block
  std::string query, key, value;           ///< the same name three times where they are one tensor
  std::string query_norm, key_norm, attention_out;
  std::string gate, up, down;  ///< an MLP with a `gate` is gated; with the name of `up`, it is that tensor's first half
  /// Beginnings of names, each with another that files may have in its place.
  std::vector<std::pair<std::string, std::string>> aliases;
  /// Beginnings of the names of tensors outside the text model, which the export copies.
  std::vector<std::string> carried;
};

/// The experts that take the MLP's place in the blocks that have them. Each is a gated MLP.
struct Mixture {
  int64_t experts = 0;
  int64_t active = 0;         ///< for each token
  int64_t width = 0;          ///< of each
  int64_t shared_width = 0;   ///< of the expert that every token goes to; 0: none
  bool renormalises = false;  ///< a token's weights sum to one
  double router_loss = 0;     ///< the auxiliary loss's coefficient
  /// In the hub's files: the block's module, and each expert's gate, up and down projections.
  std::string stored_module = "mlp", stored_gate = "gate_proj", stored_up = "up_proj", stored_down = "down_proj";
};

/// What differs from block to block.
struct Block {
  int64_t window = 0;  ///< the most keys a query sees, itself included; 0: all
  int rotary = 0;      ///< its place in `rotaries`; -1: nothing is rotated
  bool has_experts = false;
};

/// The one decoder: a family's choices, and a model's sizes.
struct Architecture {
  std::string family;  ///< a value of model.family
  ModuleNames names;
  FusedQkv fused_qkv;
  bool stores_input_major = false;  ///< the blocks' projections are stored as [in, out]

  int64_t layers = 0;
  int64_t hidden = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t mlp = 0;
  int64_t vocabulary = 0;
  int64_t context = 0;

  Norm norm = Norm::layer;
  double norm_eps = 1e-5;
  Residual residual = Residual::serial;
  Activation activation = Activation::gelu_tanh;
  Positions positions = Positions::learned;
  std::vector<Rotary> rotaries;  ///< all of one width
  std::vector<Block> blocks;
  QkNorm qk_norm = QkNorm::none;
  Mixture mixture;

  bool qkv_bias = false;
  bool attention_out_bias = false;
  bool mlp_bias = false;
  bool head_bias = false;
  bool tied = false;

  double embedding_scale = 1;
  double query_scale = 0;     ///< multiplies the scores; 0: one over the root of the head size
  double residual_scale = 1;  ///< multiplies what each sublayer adds
  double logit_scale = 1;
  /// A soft cap turns x into cap * tanh(x / cap), after its scale; 0: none.
  double score_cap = 0, logit_cap = 0;

  double init_std = 0.02;

  int64_t blocks_with_experts() const { return std::ranges::count_if(blocks, &Block::has_experts); }
  bool is_gated() const { return !names.gate.empty(); }
  int64_t rotary_pairs() const { return rotaries.empty() ? 0 : std::ssize(rotaries.front().frequencies); }
  /// Whether that many tensor ranks can share the attention. With fewer key heads than ranks, several ranks attend
  /// with one, and each projects a part of it.
  bool splits_heads(int64_t ranks) const {
    return heads % ranks == 0 &&
           (kv_heads % ranks == 0 || (ranks % kv_heads == 0 && kv_heads * head_size % ranks == 0));
  }
  /// Those with which one of that many tensor ranks attends.
  int64_t kv_heads_of_one(int64_t ranks) const { return std::max<int64_t>(kv_heads / ranks, 1); }
};

}  // namespace trainer
