trainer_library(inputs PUBLIC trainer_checkpoint trainer_config trainer_data trainer_hub trainer_report)
set_source_files_properties(agreement.cpp PROPERTIES COMPILE_DEFINITIONS TRAINER_VERSION="${PROJECT_VERSION}")
