#pragma once

#include "inputs/inputs.h"
#include "planner/search.h"

namespace trainer {

struct RunRecord;

/// A config with nothing left open, and what follows from it.
struct ResolvedRun : Plan {
  Recipe recipe;
  Hardware hardware;
  std::vector<ParamSpec> parameters;  ///< as one tensor rank would hold them
};

/// A pure function: it opens no file and no device, and talks to no rank. The `recorded` run, if any, keeps its layout
/// while that fits. The result need not fit.
ResolvedRun resolve(RunConfig config, const RunRecord* recorded, const ModelInputs& model, const Hardware& hardware,
                    bool trains);

}  // namespace trainer
