find_package(simdjson REQUIRED)
trainer_library(chat PUBLIC trainer_jinja trainer_readers trainer_text simdjson::simdjson PRIVATE trainer_config)
