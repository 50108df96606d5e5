#pragma once

#include <string>
#include <vector>

#include "base/files.h"
#include "config/sections.h"
#include "families/architecture.h"

namespace trainer {

/// What PEFT's adapter_config.json says about a plain LoRA adapter.
struct AdapterConfig {
  /// The scale is alpha / rank. A target is "all-linear", a module's name, or its end after a dot.
  LoraConfig lora;
  std::string base_model;
  std::string revision;                      ///< empty if none is recorded
  std::vector<std::string> modules_to_save;  ///< modules that the adapter holds whole
  bool swaps_expert_factors = false;         ///< as PEFT did before 0.19; see checkpoint/expert_adapters.h
};

/// Rank-stabilised scaling is folded into alpha. Any other option beyond plain LoRA is an InputError that names it.
AdapterConfig read_adapter_config(const fs::path& adapter_config_json);

/// The text of an adapter_config.json, with "all-linear" spelt out as the projections of `base`'s blocks.
std::string exported_adapter_config(const AdapterConfig& adapter, const Architecture& base);

}  // namespace trainer
