trainer_library(state PUBLIC trainer_model)
