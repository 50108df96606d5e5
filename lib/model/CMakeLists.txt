trainer_library(model PUBLIC trainer_base PRIVATE nlohmann_json::nlohmann_json)
