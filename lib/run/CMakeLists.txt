trainer_library(run PUBLIC trainer_planner)
