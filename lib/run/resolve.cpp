#include "run/resolve.h"

#include "planner/recipe.h"
#include "run/record.h"

namespace trainer {

ResolvedRun resolve(RunConfig config, const RunRecord* recorded, const ModelInputs& model, const Hardware& hardware,
                    bool trains) {
  if (recorded != nullptr) {
    ResolvedRun run =
        resolve(with_recorded_layout(config, *recorded, hardware.ranks), nullptr, model, hardware, trains);
    if (run.fits) return run;  // There may be less memory than last time.
  }
  adopt_adapter(config, model);
  const Recipe recipe = resolve_recipe(config, model.description.architecture, hardware, trains);
  return {best_plan(config, recipe, hardware), recipe, hardware,
          build_decoder(recipe.architecture, recipe.tuning).parameters};
}

}  // namespace trainer
