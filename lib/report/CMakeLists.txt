trainer_library(report PUBLIC trainer_base PRIVATE nlohmann_json::nlohmann_json)
