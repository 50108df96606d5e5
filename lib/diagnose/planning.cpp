#include "diagnose/planning.h"

#include "diagnose/profiling.h"
#include "inputs/privacy_rules.h"
#include "planner/plan_text.h"
#include "run/resolve.h"

namespace trainer {

std::string describe_plan(const RunConfig& config, const PlanRequest& request) {
  check_privacy(config);
  const Hardware hardware = imagine_hardware(request.hardware, config.device);
  const ResolvedRun plan = resolve(config, nullptr, open_model(config.model, Fetch::description), hardware, true);
  const Recipe& recipe = plan.recipe;
  if (request.form == PlanRequest::Form::program) return to_text(RankPlan(recipe, plan.layout, 0).training);
  if (request.form == PlanRequest::Form::profile)
    return summary_text(plan, recipe, hardware) + "\n\n" + dry_run_profile(recipe, plan.layout, hardware);

  const std::vector<Plan> alternatives = alternative_plans(plan.config, recipe, hardware);
  if (request.form == PlanRequest::Form::json) return plan_json(plan, alternatives, recipe, hardware) + '\n';
  const std::string summary = summary_text(plan, recipe, hardware);
  if (alternatives.empty() && !plan.fits)
    return format_text("{}\n{}.\n", summary, remedy_text(plan, alternatives, hardware));
  return format_text("{}\n\nLayouts that fit:\n{}\n", summary, alternatives_text(alternatives, recipe));
}

}  // namespace trainer
