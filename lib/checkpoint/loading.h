#pragma once

#include "checkpoint/sources.h"
#include "checkpoint/staging.h"
#include "comm/ranks.h"

namespace trainer {

/// Fills this rank's shards from `source`, reading nothing else; ranks that keep whole weights then gather them.
/// Collective. If reading fails on any rank, it throws on all.
void load_weights(Store& store, std::span<const ParamSpec> parameters, const ParamSource& source, Device& device,
                  const Kernels& kernels, const Ranks& ranks);

/// A source of the trained parameters as they are in the ranks' stores. Making it and each call are collective, and
/// only the leader's `out` is written. The arguments outlive it.
ParamSource gathering_source(const Store& store, std::span<const ParamSpec> parameters, Field field, Staging& staging,
                             const Ranks& ranks);

}  // namespace trainer
