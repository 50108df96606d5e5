trainer_library(model PUBLIC trainer_comm trainer_families trainer_kernels)
file(GLOB expert_sources CONFIGURE_DEPENDS experts/*.cpp)
target_sources(trainer_model PRIVATE ${expert_sources})
