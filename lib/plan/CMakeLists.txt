trainer_library(plan PUBLIC trainer_state)
