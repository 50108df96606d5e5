find_package(simdjson REQUIRED)
pkg_check_modules(compression REQUIRED IMPORTED_TARGET zlib libzstd)
trainer_library(readers PUBLIC trainer_hub
  PRIVATE trainer_config simdjson::simdjson PkgConfig::compression ${CMAKE_DL_LIBS})

# Arrow brings dozens of shared libraries, so it lives in a module beside the programs that is loaded on first use.
if(TRAINER_PARQUET)
  find_package(Parquet REQUIRED)
  add_library(trainer_parquet MODULE parquet/module.cpp)
  target_include_directories(trainer_parquet PRIVATE ${PROJECT_SOURCE_DIR}/lib)
  target_link_libraries(trainer_parquet PRIVATE Parquet::parquet_shared)
  set_target_properties(trainer_parquet PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  add_dependencies(trainer_readers trainer_parquet)
endif()
