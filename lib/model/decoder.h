#pragma once

#include <memory>
#include <optional>

#include "config/sections.h"
#include "families/architecture.h"
#include "model/layer.h"

namespace trainer {

/// What is trained, and how.
struct Tuning {
  bool trains = true;  ///< false for evaluation and generation, where every parameter is frozen
  double dropout = 0;
  std::vector<std::string> freeze, unfreeze;
  std::optional<LoraConfig> lora;
  std::optional<PreferenceConfig> preference;
};

/// One tensor rank's way of cutting the model up. It changes neither the parameters' names nor the result.
struct Cut {
  int tensor_rank = 0;
  int tensor_degree = 1;
  bool halve_parallel_blocks = false;
  int64_t chunked_blocks = 0;  ///< the first ones; see model/mixers/chunked_mlp.h
  int mlp_chunks = 1;
  int expert_rank = 0;
  int expert_degree = 1;

  /// Tensor ranks split the experts as expert ranks do.
  Range own_experts(int64_t experts) const {
    return even_part(experts, int64_t{expert_degree} * tensor_degree,
                     int64_t{expert_rank} * tensor_degree + tensor_rank);
  }
};

/// The model as a stack of layers: the embedding, the blocks' sublayers, and the head.
struct Decoder {
  std::vector<ParamSpec> parameters;
  std::vector<std::unique_ptr<Layer>> layers;
  std::vector<std::string> adapted_modules;

  /// The first layer with anything to train, where the backward pass stops; the number of layers if there is none.
  int first_trained_layer() const;
};

/// The parameter's elements that one token meets.
inline int64_t active_size(const ParamSpec& spec, const Architecture& architecture) {
  return spec.experts > 0 ? spec.size() / spec.experts * architecture.mixture.active : spec.size();
}

/// Refuses a tensor degree that does not fit the heads, and globs or LoRA targets that match nothing.
Decoder build_decoder(const Architecture& architecture, const Tuning& tuning, const Cut& cut = {});

}  // namespace trainer
