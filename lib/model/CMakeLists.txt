trainer_library(model PUBLIC trainer_comm trainer_families trainer_kernels)
file(GLOB nested_sources CONFIGURE_DEPENDS experts/*.cpp mixers/*.cpp)
target_sources(trainer_model PRIVATE ${nested_sources})
