#pragma once

#include "families/description.h"
#include "families/families.h"

namespace trainer {

const Family& family_of(const JsonConfig& config);

/// The part of a multimodal config that describes its text model, or all of any other config.
JsonConfig text_model_of(const JsonConfig& config);
/// `config` with that part replaced.
JsonConfig with_text_model(const JsonConfig& config, JsonConfig text);

/// The model that Transformers would build from `config`. Throws a SettingError under the key that is to blame.
ModelDescription describe(const JsonConfig& config);

}  // namespace trainer
