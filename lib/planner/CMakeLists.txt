trainer_library(planner PUBLIC trainer_plan PRIVATE trainer_config)
