#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "families/architecture.h"

namespace trainer {

/// The keys of config.json that hold a family's settings. The key of something that the family cannot vary is empty.
struct ConfigKeys {
  std::string layers = "num_hidden_layers";
  std::string hidden = "hidden_size";
  std::string heads = "num_attention_heads";
  std::string mlp = "intermediate_size";
  std::string context = "max_position_embeddings";
  std::string activation = "hidden_act";
  std::string norm_eps;
  std::string kv_heads, head_size, attention_bias, mlp_bias, parallel_residual;
  std::string rotary_base, rotary_fraction, rotary_width;
  std::string attention_dropout = "attention_dropout";
  std::vector<std::string> dropouts;  ///< of the embedding and the residual branches
};

enum class Windows {
  none,
  every_layer,   ///< `sliding_window` holds for all blocks
  later_layers,  ///< with `use_sliding_window`, it holds from block `max_window_layers` on
};

/// A row of the table of families.
struct Family {
  std::string model_type;
  std::string model_class;
  /// The family's choices, with what Transformers assumes for keys that config.json lacks. A size of 0 follows from
  /// the other sizes.
  Architecture defaults;
  ConfigKeys keys;
  Windows windows = Windows::none;
  std::optional<int64_t> default_eos;
  double default_dropout = 0;
};

std::span<const Family> families();

/// The row whose `defaults.family` is `name`, or null.
const Family* find_family(std::string_view name);

}  // namespace trainer
