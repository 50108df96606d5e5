#pragma once

#include "output/resuming.h"

/// How a DPO run comes by its reference's scores, and keeps them.
namespace trainer {

/// Gives the engine the scores of every pair that the run will meet, if its loss has a reference. They come from the
/// output folder, or else from the `initial` weights, which the engine has for that time only. A private run keeps
/// none. Returns false if the job, which `began` then, is to stop first; what was scored by then is kept. Collective.
bool prepare_reference(const Run& run, Engine& engine, const RunFolder& folder, const ResumePlan& resume_plan,
                       const ParamSource& initial, std::chrono::steady_clock::time_point began);

/// For an evaluation: the scores of the run's validation pairs by the model that `start` would train. The worker has no
/// engine before or after. Collective.
ReferenceScores score_validation(Worker& worker, RunConfig start, const Run& run);

}  // namespace trainer
