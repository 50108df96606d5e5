find_package(spdlog REQUIRED)
trainer_library(base PUBLIC Threads::Threads PRIVATE spdlog::spdlog)
