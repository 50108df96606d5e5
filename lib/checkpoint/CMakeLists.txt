find_package(OpenMP REQUIRED COMPONENTS CXX)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)
trainer_library(checkpoint PUBLIC trainer_state PRIVATE nlohmann_json::nlohmann_json PkgConfig::xxhash OpenMP::OpenMP_CXX)
set_source_files_properties(saver.cpp PROPERTIES COMPILE_OPTIONS -O3) # vectorises its check of every value
