#include "families/positions_override.h"

#include "families/block_rotaries.h"
#include "families/rotary_scaling.h"
#include "families/transformers_config.h"

namespace trainer {
namespace {

void replace_scaling(JsonConfig& text, const Family& family, const Architecture& model, const std::string& setting) {
  if (family.keys.rotary_base.empty())
    throw SettingError("rope_scaling", "is set, but a {} model has none in Transformers; remove it", model.family);
  text.set("rope_scaling", JsonConfig(setting, "model.rope_scaling"));
  const JsonConfig scaling = text.section("rope_scaling");
  refuse_unknown_keys(scaling);
  const auto original = scaling.integer(original_context_key, 1, INT32_MAX);
  if (original && (text.has(original_context_key) || family.keys.only_longrope))
    text.set(original_context_key, *original);
  write_rotaries(text, family, model);
}

void raise_context(JsonConfig& text, const Family& family, const Architecture& model, int64_t context) {
  if (model.rotaries.empty()) {
    throw SettingError("context", "is {}, but the model has learned only {} positions; remove it", context,
                       model.context);
  }
  const Rotary& rotary = model.rotaries.front();
  if (rotary.dynamic_factor > 0) {
    throw SettingError("context",
                       "is {}, but with dynamic scaling the context is its factor times the model's; "
                       "raise the factor in model.rope_scaling",
                       context);
  }
  if (rotary.longest_short > 0) {  // Longrope's would follow the new context.
    JsonConfig scaling = text.section("rope_scaling");
    scaling.set("attention_factor", double{rotary.attention_factor});
    text.set("rope_scaling", scaling);
  }
  text.set(family.keys.context, context);
  if (const std::string common = ConfigKeys{}.context; text.has(common)) text.set(common, context);
}

}  // namespace

void override_positions(ModelDescription& description, const std::optional<std::string>& rope_scaling,
                        std::optional<int64_t> context) try {
  Architecture& model = description.architecture;
  const auto edit = [&](const auto& change) {
    const JsonConfig given(description.config_json);
    const Family& family = family_of(given);
    JsonConfig text = text_model_of(given);
    write_rotaries(text, family, model);
    change(text, family);
    const ModelDescription edited = describe(with_text_model(given, std::move(text)));
    description.config_json = edited.config_json;
    model.rotaries = edited.architecture.rotaries;
    model.context = edited.architecture.context;
  };
  if (rope_scaling)
    edit([&](JsonConfig& text, const Family& family) { replace_scaling(text, family, model, *rope_scaling); });
  if (context > model.context)
    edit([&](JsonConfig& text, const Family& family) { raise_context(text, family, model, *context); });
} catch (const SettingError& error) {
  // A multimodal config.json has the key within its text model's object.
  const std::string_view message = error.what();
  if (const size_t at = error.key().find("rope_scaling"); at != std::string::npos) {
    const std::string_view rest = message.substr(at + std::string_view("rope_scaling").size());
    throw SettingError("model.rope_scaling", "{}{}", rest.starts_with('.') ? "has a fault: " : "", rest.substr(1));
  }
  if (error.key() != "context") throw;
  throw SettingError("model.context", "{}", message.substr(error.key().size() + 1));
}

}  // namespace trainer
