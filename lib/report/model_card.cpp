#include "report/model_card.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <iomanip>
#include <sstream>

#include "base/format.h"
#include "base/sizes.h"

namespace trainer {
namespace {

constexpr std::string_view signature = "<!-- A model card written by trainer. -->";
constexpr std::string_view training_heading = "\n## Training\n";
constexpr std::string_view loss_opening = ", to a validation loss of ";
constexpr std::string_view chat_command = "trainer generate --model . --chat";
constexpr std::string_view privacy_heading = "\n## Privacy\n";

bool is_shown(std::string_view key, bool is_private) {
  constexpr std::array starts{
      "data.sequence_length", "model.dropout",  "train.batch_size", "train.precision", "train.seed",
      "train.freeze",         "train.unfreeze", "optimizer.",       "lora.",           "privacy.",
      "preference."};
  if (key == "data.packing" || key == "train.clip_norm") return !is_private;
  return std::ranges::any_of(starts, [&](const char* start) { return key.starts_with(start); });
}

std::string yaml_string(const std::string& text) { return (std::ostringstream() << std::quoted(text)).str(); }

std::string front_matter(const ModelCard& card) {
  std::string yaml =
      format_text("---\nlibrary_name: {}\npipeline_tag: text-generation\n", card.is_adapter ? "peft" : "transformers");
  if (!card.base_model.empty()) yaml += format_text("base_model: {}\n", yaml_string(card.base_model));
  if (!card.data_sets.empty()) yaml += "datasets:\n";
  for (const std::string& id : card.data_sets) yaml += format_text("- {}\n", yaml_string(id));
  yaml += format_text("tags:\n- {}\n", card.family);
  if (card.is_adapter) yaml += "- lora\n";
  if (card.training.find(privacy_heading) != std::string::npos) yaml += "- differential-privacy\n";
  return yaml + "---\n";
}

std::string usage(const ModelCard& card) {
  const char* loader = card.is_adapter ? "AutoPeftModelForCausalLM" : "AutoModelForCausalLM";
  std::string code = format_text("from {} import {}\n", card.is_adapter ? "peft" : "transformers", loader);
  if (card.has_tokenizer) code += "from transformers import AutoTokenizer\n";
  code +=
      format_text("\npath = \".\"  # this folder, or its id on the hub\nmodel = {}.from_pretrained(path)\n", loader);
  if (card.has_tokenizer) {
    std::string ends;
    for (const int64_t token : card.end_tokens) ends += format_text("{}{}", ends.empty() ? "" : ", ", token);
    const char* ids = card.chats ? R"(messages = [{"role": "user", "content": "Hello"}]
ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt").input_ids)"
                                 : R"(ids = tokenizer("The", return_tensors="pt").input_ids)";
    code += format_text(R"(tokenizer = AutoTokenizer.from_pretrained(path)
{}
print(tokenizer.decode(model.generate(input_ids=ids, max_new_tokens={}{})[0]))
)",
                        ids, card.chats ? 64 : 12, ends.empty() ? "" : format_text(", eos_token_id=[{}]", ends));
  }
  std::string remark =
      card.has_nf4_base ? "\nThe adapter was trained on its base in NF4. For the same model, pass "
                          "`quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=\"nf4\")`.\n"
                        : "";
  if (!card.rope_scaling.empty()) {
    remark += format_text(
        "\nThe adapter was trained with `\"rope_scaling\": {}` in its base's config.json. PEFT does not apply that, so "
        "load the base with it, or merge the adapter with `trainer export --merge`.\n",
        card.rope_scaling);
  }
  if (card.chats) remark += format_text("\nTo talk to it on the terminal, run `{}`.\n", chat_command);
  return format_text("\n## Use\n\n```python\n{}```\n{}", code, remark);
}

}  // namespace

std::string training_section(const TrainingAccount& account) {
  const bool is_private = account.config.contains("privacy.delta");
  std::string text = format_text("{}\nTrained for {} step{}", training_heading, format_count(account.steps),
                                 account.steps == 1 ? "" : "s");
  if (account.validation_loss && !is_private) {
    text += format_text("{}{:.4f}", loss_opening, *account.validation_loss);
    if (!account.config.contains("preference.loss"))
      text += format_text(" (perplexity {:.2f})", std::exp(*account.validation_loss));
  }
  text += ", with these settings:\n\n```yaml\n";
  for (const auto& [key, value] : account.config) {
    if (is_shown(key, is_private) && value != "[]" && value != "null") text += format_text("{}: {}\n", key, value);
  }
  text += "```\n";
  return account.privacy.empty() ? text : format_text("{}{}\n{}\n", text, privacy_heading, account.privacy);
}

std::optional<std::string> training_section_of(const std::string& card) {
  if (card.find(signature) == std::string::npos) return {};
  std::string text = card;
  std::erase(text, '\r');
  return text.substr(std::min(text.find(training_heading), text.size()));
}

bool shows_chat(const std::string& card) { return card.find(chat_command) != std::string::npos; }

std::string without_validation_loss(std::string training_section) {
  const size_t at = training_section.find(loss_opening);
  if (at != std::string::npos) training_section.erase(at, training_section.find(')', at) + 1 - at);
  return training_section;
}

std::string model_card(const ModelCard& card) {
  const std::string base = card.base_model.empty() ? "" : card.base_model.substr(card.base_model.find('/') + 1);
  const char* kind = card.is_adapter ? "LoRA adapter" : card.training.empty() ? "Model" : "Fine-tuned model";
  std::string text = format_text("{}\n{}\n\n# {}\n\n", front_matter(card), signature,
                                 !base.empty()     ? format_text("{} from {}", kind, base)
                                 : card.is_adapter ? kind
                                                   : "Language model");
  text += format_text("{} causal language model of the `{}` family, with {} parameters.",
                      card.is_adapter ? "An adapter for a" : "A", card.family, format_count(card.parameters));
  if (!base.empty()) {
    text += format_text(" It derives from `{}` at commit `{}`; see that model for its licence and its limits.",
                        card.base_model, card.revision);
  }
  return text + '\n' + usage(card) + card.training;
}

}  // namespace trainer
