#pragma once

#include "plan/program.h"

namespace trainer {

/// One stage's passes over its layers, with the sends and receives between them, but nothing on units yet.
Program schedule_passes(const Outline& outline, const Rhythm& rhythm, int stage);

/// The share of a step in which the average stage waits, if forward, backward and weight gradient cost the same.
double idle_share(const Outline& outline, const Rhythm& rhythm);

}  // namespace trainer
