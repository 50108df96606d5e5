#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

/// The README.md of an export, as the Hugging Face hub reads it. People publish it, so it names no local path.
namespace trainer {

struct TrainingAccount {
  int64_t steps = 0;
  std::optional<double> validation_loss;
  std::map<std::string, std::string> config;  ///< from keys to one line of YAML; the card picks those that it shows
  std::string privacy;                        ///< a private run's guarantee, as a paragraph of Markdown
};

/// The part of a card that says how the weights were trained. A private run's holds nothing that depends on data.
std::string training_section(const TrainingAccount& account);

/// That part of a card which `model_card` wrote; empty if it has none, and absent for anyone else's card.
std::optional<std::string> training_section_of(const std::string& card);

/// Whether `model_card` wrote it for a model that chats.
bool shows_chat(const std::string& card);

/// For weights that are not the ones that were validated.
std::string without_validation_loss(std::string training_section);

struct ModelCard {
  bool is_adapter = false;
  bool has_tokenizer = false;
  std::string family;
  int64_t parameters = 0;
  std::string base_model, revision;    ///< if the base is on the hub
  std::vector<std::string> data_sets;  ///< those on the hub
  std::string training;                ///< a training section
  bool has_nf4_base = false;           ///< of an adapter
  std::vector<int64_t> end_tokens;     ///< of an adapter, if they are not its base's
  std::string rope_scaling;            ///< of an adapter, as JSON, if it is not its base's
  bool chats = false;                  ///< it was trained on conversations
};

std::string model_card(const ModelCard& card);

}  // namespace trainer
