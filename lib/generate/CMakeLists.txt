trainer_library(generate PUBLIC trainer_output)
