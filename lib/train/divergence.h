#pragma once

#include "run/batches.h"

/// How a run that has gone wrong is recognised, and what its user is advised.
namespace trainer {

/// How many steps in a row may have a loss above the limit. A spike passes sooner.
constexpr int64_t most_high_steps = 20;

/// The loss above which a model is ruined: far above both what it began with and a uniform guess. A `start` that is not
/// finite does not count.
double loss_limit(double start, int64_t vocabulary);

/// For a run without validation data: the loss on a few sequences, the same each time. A private run's are made up.
/// Collective.
double sample_loss(const Run& run, Engine& engine, const Batches& batches);

/// The flags that start the run anew with a lower learning rate, as the end of an error message.
std::string lower_rate_advice(const RunConfig& config);

/// The same for a type with a wider range than fp16.
std::string wider_type_advice(const Run& run);

}  // namespace trainer
