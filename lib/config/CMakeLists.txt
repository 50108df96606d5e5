find_package(yaml-cpp REQUIRED)
trainer_library(config PUBLIC trainer_base PRIVATE yaml-cpp::yaml-cpp)
