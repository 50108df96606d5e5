trainer_library(train PUBLIC trainer_checkpoint trainer_config trainer_data trainer_hub trainer_plan trainer_report
                PRIVATE nlohmann_json::nlohmann_json)
