trainer_library(jinja PUBLIC trainer_base nlohmann_json::nlohmann_json)
