#pragma once

#include "checkpoint/sources.h"

namespace trainer {

/// `source` with its quantised parameters as the layers see them: rounded to NF4, and widened again. It serves whole
/// rows, and needs no device.
ParamSource nf4_source(ParamSource source);

}  // namespace trainer
