trainer_library(checkpoint PUBLIC trainer_state PRIVATE nlohmann_json::nlohmann_json)
