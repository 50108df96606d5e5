find_package(simdjson REQUIRED)
trainer_library(examples PUBLIC trainer_readers trainer_text PRIVATE trainer_config simdjson::simdjson)
