#pragma once

#include "run/run.h"

/// What the steps of a run train on, and how many there are.
namespace trainer {

/// From a step, counted from 0, to its sequences, which are the same on every rank.
using Batches = std::function<std::vector<Sequence>(int64_t)>;

/// Each of data.train's sequences once an epoch, as the seed decides.
Batches epoch_batches(const Run& run);

/// Each record of data.train with probability `rate`, under a fresh secret key. Collective.
Batches poisson_batches(const Run& run, double rate);

/// The data's sequences as they lie, `size` at a time. Batches past the end are empty.
Batches batches_in_order(const Dataset& data, int64_t size);

/// Random tokens of full length, for a run without data.
Batches made_up_batches(const Recipe& recipe);

/// train.steps, or the steps of train.epochs, which need the data.
int64_t count_steps(const Run& run);

/// How many steps end an interval, of those after `steps.begin` up to and with `steps.end`; 0 without one. An interval
/// of epochs ends with the step at which a run of that many epochs would.
int64_t count_intervals(const Run& run, const std::optional<Interval>& every, Range steps);

}  // namespace trainer
