#pragma once

#include <optional>
#include <string>
#include <vector>

#include "comm/ranks.h"
#include "config/sections.h"
#include "families/architecture.h"
#include "text/tokenizer.h"
#include "weights/weight_files.h"

namespace trainer {

/// The model that some weights were trained on or with, by its content. Runs, checkpoints and adapters record it, so
/// that they are never used with another. A fingerprint that is empty is not known.
struct ModelIdentity {
  /// Its key among a run's notes, and in the metadata of an adapter's safetensors file.
  static constexpr const char* key = "model_identity";

  std::string architecture;  ///< of the base
  bool tied = true;          ///< false if the base's head is its own, whatever config.json says
  std::string commit;        ///< of a base on the hub
  std::string weights;       ///< of the base
  BaseStorage storage = BaseStorage::native;
  std::string adapter;  ///< that a run started from
  std::string tokenizer;
  std::vector<int32_t> end_tokens;  ///< that training taught
  bool chats = false;               ///< training has met conversations
  // The run's settings of those names, which change the base's config.json.
  std::optional<std::string> rope_scaling;
  std::optional<int64_t> context;

  std::string to_json() const;
  /// Errors name `origin`.
  static ModelIdentity from_json(const std::string& text, const std::string& origin);
};

/// Which of "config.json", "weights", "adapter" and "tokenizer" differ, among those that both know.
std::vector<std::string> changed_parts(const ModelIdentity& recorded, const ModelIdentity& now);

/// Of what decides the model's output, and of no other key of its config.json.
std::string fingerprint_of(const Architecture& architecture);

/// Of what each id stands for.
std::string fingerprint_of(const Tokenizer& tokenizer);

/// Of the values of a model's parameters: the same in any file format, in any shards and in any type that holds them
/// exactly. Collective; the ranks share the reading.
std::string fingerprint_of(const WeightFiles& files, const Architecture& architecture, const Ranks& ranks);

/// The same for all of an adapter's tensors, on one rank.
std::string fingerprint_of(const WeightFiles& files);

}  // namespace trainer
