#pragma once

#include "train/session.h"

namespace trainer {

/// Trains as the session's config says, and writes its output folder. Collective.
void train(Session& session);

}  // namespace trainer
