add_executable(mock_trainer mock_trainer.cpp)
target_compile_options(mock_trainer PRIVATE -O0)
target_link_libraries(mock_trainer PRIVATE trainer_apps)

# Not in bin, where no program should find it by accident.
add_library(mock_driver MODULE mock_driver.cpp)
set_target_properties(mock_driver PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/mock_driver)
add_dependencies(mock_trainer mock_driver)
