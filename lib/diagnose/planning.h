#pragma once

#include "config/run_config.h"
#include "planner/hardware.h"

namespace trainer {

struct PlanRequest {
  enum class Form { text, json, program, profile };
  HardwareRequest hardware;
  Form form = Form::text;
};

/// What `trainer plan` prints. It reads only the model's config.json.
std::string describe_plan(const RunConfig& config, const PlanRequest& request);

}  // namespace trainer
