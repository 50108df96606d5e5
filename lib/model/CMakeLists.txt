trainer_library(model PUBLIC trainer_comm trainer_kernels PRIVATE nlohmann_json::nlohmann_json)
