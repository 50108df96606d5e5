trainer_library(plan PUBLIC trainer_state PRIVATE trainer_config)
