find_package(simdjson REQUIRED)
trainer_library(data PUBLIC trainer_token_cache PRIVATE trainer_config simdjson::simdjson)
