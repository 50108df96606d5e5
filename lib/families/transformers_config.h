#pragma once

#include "families/description.h"
#include "families/json_config.h"

namespace trainer {

/// The model that Transformers would build from `config`. Throws a SettingError under the key that is to blame.
ModelDescription describe(const JsonConfig& config);

}  // namespace trainer
