#pragma once

#include "checkpoint/sources.h"
#include "families/adapter_config.h"

/// The tensors of PEFT adapters.
namespace trainer {

/// A stored adapter, seen under the names of its base model's tensors.
class StoredAdapter {
 public:
  StoredAdapter(AdapterConfig config, const fs::path& weights, const Architecture& base);

  /// Without the targets that the base lacks, which PEFT passes over, and with its patterns and tokens put in `lora`.
  const AdapterConfig& config() const { return config_; }
  /// The base as the adapter leaves it: perhaps with another vocabulary, or with a head that is no longer tied.
  const Architecture& architecture() const { return architecture_; }

  const WeightFiles& files() const { return *files_; }

  bool holds(const std::string& tensor) const { return names_.contains(tensor); }
  /// The base's tensors that were trained beside the low-rank factors.
  std::vector<std::string> trained_tensors() const;

  /// Reads what the adapter holds, and the rest from `base`. A tensor that nothing asks for is refused.
  ParamSource over(ParamSource base, std::span<const ParamSpec> parameters) const;

 private:
  void apply_patterns(std::span<const std::string> modules);
  void find_token_rows();
  bool is_saved_whole(const std::string& tensor) const;
  void refuse_others(std::span<const ParamSpec> parameters) const;

  AdapterConfig config_;
  Architecture architecture_;
  fs::path path_;
  std::shared_ptr<const WeightFiles> files_;
  std::map<std::string, std::string> names_;  ///< from ours to the file's
  std::map<std::string, ParamSpec> rows_;     ///< a table's trained rows, under the file's name and in its order
};

/// What goes into a new adapter.
struct AdapterContents {
  std::vector<ParamSpec> parameters;  ///< under PEFT's names
  ParamSource source;                 ///< of those
  AdapterConfig config;               ///< without its base
};

/// Whether a tensor has other tokens than in `base`, beyond new ones whose rows are trained.
bool is_resized(const ParamSpec& spec, std::span<const ParamSpec> parameters, const Architecture& base);

/// The low-rank factors, the trained rows, and the base's tensors that were trained or that `is_changed` picks. `base`
/// is the model as its own files have it.
AdapterContents adapter_contents(const LoraConfig& lora, const Architecture& base,
                                 std::span<const ParamSpec> parameters, const ParamSource& weights,
                                 const std::function<bool(const ParamSpec&)>& is_changed);

/// `weights` with each adapter added to its matrix, and the trained rows in place. It serves whole rows of one expert
/// at a time, also those of a head that `parameters` ties to the embedding. The arguments outlive it.
ParamSource merged_source(const LoraConfig& lora, const Architecture& architecture,
                          std::span<const ParamSpec> parameters, const ParamSource& weights);

}  // namespace trainer
