#pragma once

#include "families/description.h"

namespace trainer {

/// Puts model.rope_scaling in the place of config.json's, and raises its context to model.context, in the text and in
/// the architecture. What the model cannot take is a SettingError under one of those keys.
void override_positions(ModelDescription& description, const std::optional<std::string>& rope_scaling,
                        std::optional<int64_t> context);

}  // namespace trainer
