find_package(CLI11 REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(trainer ${sources})
# CLI11_COMPILE leaves CLI11's function bodies to cli11.cpp, which makes every other file quick to compile.
target_compile_definitions(trainer PRIVATE TRAINER_VERSION="${PROJECT_VERSION}" CLI11_COMPILE)
target_link_libraries(trainer PRIVATE CLI11::CLI11)
target_link_libraries(trainer PRIVATE trainer_base)
set_source_files_properties(cli11.cpp PROPERTIES COMPILE_OPTIONS -O0)
target_link_libraries(trainer PRIVATE trainer_config)
