#include "diagnose/planning.h"

#include "diagnose/profiling.h"
#include "inputs/inputs.h"
#include "inputs/privacy_rules.h"
#include "planner/plan_text.h"
#include "planner/recipe.h"

namespace trainer {

std::string describe_plan(RunConfig config, const PlanRequest& request) {
  check_privacy(config);
  const Hardware hardware = imagine_hardware(request.hardware, config.device);
  const ModelInputs model = open_model(config.model, Fetch::description);
  adopt_adapter(config, model);
  const Architecture& architecture = model.description.architecture;
  const Recipe recipe = settle_recipe(config, architecture, hardware, true);
  const Plan plan = best_plan(config, recipe, hardware);
  if (request.form == PlanRequest::Form::program) return to_text(RankPlan(recipe, plan.layout, 0).training);
  if (request.form == PlanRequest::Form::profile)
    return summary_text(plan, recipe, hardware) + "\n\n" + dry_run_profile(recipe, plan.layout, hardware);

  const std::vector<Plan> alternatives = alternative_plans(config, recipe, hardware);
  if (request.form == PlanRequest::Form::json) return plan_json(plan, alternatives, recipe, hardware) + '\n';
  const std::string summary = summary_text(plan, recipe, hardware);
  if (alternatives.empty() && !plan.fits)
    return std::format("{}\n{}.\n", summary, remedy_text(plan, alternatives, hardware));
  return std::format("{}\n\nLayouts that fit:\n{}\n", summary, alternatives_text(alternatives, recipe));
}

}  // namespace trainer
