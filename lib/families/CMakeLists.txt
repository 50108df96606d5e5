trainer_library(families PUBLIC trainer_base PRIVATE nlohmann_json::nlohmann_json)
