trainer_library(engine PUBLIC trainer_privacy trainer_schedule trainer_self_test PRIVATE PkgConfig::SODIUM)
