#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/files.h"
#include "config/sections.h"
#include "families/architecture.h"

namespace trainer {

/// What PEFT's adapter_config.json says about a LoRA adapter.
struct AdapterConfig {
  /// The scale is alpha / rank. A target is "all-linear", a module's name, or its end after a dot.
  LoraConfig lora;
  std::string base_model;
  std::string revision;                      ///< empty if none is recorded
  std::vector<std::string> modules_to_save;  ///< modules that the adapter holds whole
  bool swaps_expert_factors = false;         ///< as PEFT did before 0.19; see checkpoint/expert_adapters.h

  /// `trainable_token_indices`, by the end of a module's name. An empty name is the embedding's.
  std::map<std::string, std::vector<int64_t>> token_indices;

  /// Python's regular expressions, which `StoredAdapter` turns into `lora.targets` and `lora.shapes`. Of the ranks' and
  /// the alphas', the first that fits a module counts.
  std::string target_pattern;
  std::vector<std::pair<std::string, double>> rank_pattern, alpha_pattern;
  bool rank_stabilised = false;
};

/// Rank-stabilised scaling is folded into alpha. An option that is not supported is an InputError that names it.
AdapterConfig read_adapter_config(const fs::path& adapter_config_json);

/// The text of an adapter_config.json, with "all-linear" spelt out as the projections of `base`'s blocks.
std::string exported_adapter_config(const AdapterConfig& adapter, const Architecture& base);

}  // namespace trainer
