trainer_library(diagnose PUBLIC trainer_run)
