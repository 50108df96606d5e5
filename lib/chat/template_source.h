#pragma once

#include <optional>
#include <string>

#include "config/sections.h"
#include "jinja/template.h"
#include "text/tokenizer.h"

/// Where the text of a chat template comes from.
namespace trainer {

struct TemplateSource {
  std::string text;
  std::string name;                    ///< for messages
  std::optional<std::string> closing;  ///< what a template of roles puts after an answer; empty for any other
};

/// Whether data.chat is a preset, or some role has a template.
bool uses_roles(const DataConfig& config);

/// The template that the config names: a preset, the roles' templates or a .jinja file. Empty if the model's own is
/// meant. One of roles starts with `bos`, the text of a BOS that the tokenizer adds; training leaves that to the
/// tokenizer, but Transformers does not. Faults are a SettingError.
std::optional<TemplateSource> named_template(const DataConfig& config, const std::string& bos = "");

/// The texts of the special tokens, such as "eos_token", as the variables that Transformers gives a template.
jinja::Json special_tokens(const Tokenizer& tokenizer);

/// data.chat_date, or today.
int64_t chat_date(const DataConfig& config);

/// The model's own template of that name, which is "default" or "tool_use", if it has one.
std::optional<TemplateSource> own_template(const Tokenizer& tokenizer, const std::string& name = "default");

}  // namespace trainer
