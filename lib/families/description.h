#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/dtype.h"
#include "base/files.h"
#include "config/sections.h"
#include "families/architecture.h"

namespace trainer {

/// A model without its weights.
struct ModelDescription {
  Architecture architecture;
  std::string config_json;          ///< as read or made
  std::vector<int32_t> eos_tokens;  ///< those of config.json that lie within the vocabulary
  bool has_dropout = false;         ///< Transformers would train with a non-zero rate under this config.json
};

/// Reads a config of Transformers 4 or 5. Whatever `Architecture` cannot express is an InputError that names the key.
ModelDescription read_description(const fs::path& config_json);

/// Reads the text of a config.json; errors name `origin`.
ModelDescription parse_description(std::string config_json, const fs::path& origin);

/// The vocabulary defaults to `tokenizer_size`, which is 0 if there is no tokenizer. An impossible shape is a
/// SettingError under the key model.NAME.
ModelDescription describe_new_model(const NewModelConfig& shape, int64_t tokenizer_size, std::optional<int32_t> eos);

/// A config.json that Transformers 4 and 5 both read right. The vocabulary is that of `description.architecture`, which
/// the caller may have grown. `dropout` is the rate of the embedding and the residual branches.
std::string exported_config(const ModelDescription& description, DType weights, double dropout);

/// Whether a stored tensor lies outside the text model of a multimodal one.
bool is_carried_tensor(const Architecture& architecture, std::string_view name);

/// Whether a stored tensor is no parameter: a buffer that old files hold, or a head beside a tied embedding.
bool is_ignored_tensor(const Architecture& architecture, std::string_view name);

/// The names under which files may hold the tensor `name`, `name` first. Take the first that is present.
std::vector<std::string> stored_names(const Architecture& architecture, const std::string& name);

}  // namespace trainer
