#pragma once

#include "config/run_config.h"

namespace trainer {

struct PlanRequest {
  enum class Form { text, json, program, profile };
  int ranks = 1;
  std::string device;  ///< empty: this machine's
  Form form = Form::text;
};

/// What `trainer plan` prints. It reads only the model's config.json.
std::string describe_plan(RunConfig config, const PlanRequest& request);

}  // namespace trainer
