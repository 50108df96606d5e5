find_package(simdjson REQUIRED)
trainer_library(token_cache PUBLIC trainer_examples PkgConfig::checksums PRIVATE trainer_config simdjson::simdjson)
