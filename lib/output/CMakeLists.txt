trainer_library(output PUBLIC trainer_run PRIVATE nlohmann_json::nlohmann_json)
