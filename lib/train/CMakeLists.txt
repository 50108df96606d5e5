trainer_library(train PUBLIC trainer_checkpoint trainer_config trainer_data trainer_generate trainer_hub trainer_planner trainer_privacy trainer_report
                trainer_self_test
                PRIVATE nlohmann_json::nlohmann_json)
set_source_files_properties(agreement.cpp PROPERTIES COMPILE_DEFINITIONS TRAINER_VERSION="${PROJECT_VERSION}")
