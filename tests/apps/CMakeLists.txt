add_executable(mock_trainer mock_trainer.cpp)
target_compile_options(mock_trainer PRIVATE -O0)
target_link_libraries(mock_trainer PRIVATE trainer_apps)

# Not in bin, where no program should find it by accident.
add_library(mock_driver MODULE mock_driver.cpp)
set_target_properties(mock_driver PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/mock_driver)
add_dependencies(mock_trainer mock_driver)

if(NOT TRAINER_CUDA)
  add_executable(trainer_on_mock_nccl mock_nccl/nccl.cpp ${PROJECT_SOURCE_DIR}/lib/comm/cuda/nccl_group.cpp)
  target_compile_options(trainer_on_mock_nccl PRIVATE -O0)
  target_include_directories(trainer_on_mock_nccl PRIVATE mock_nccl)
  target_link_libraries(trainer_on_mock_nccl PRIVATE trainer_commands ${CMAKE_DL_LIBS})
  # The first is open_mpi_group.
  target_link_options(trainer_on_mock_nccl PRIVATE LINKER:--wrap=_ZN7trainer14open_mpi_groupERKNS_5RanksE,--wrap=mmap
                      LINKER:--export-dynamic-symbol=ncclGetVersion)

  find_library(FABRIC_LIBRARY libfabric.so.1)
  if(FABRIC_LIBRARY)
    add_library(mock_plugin MODULE mock_nccl/plugin.cpp)
    target_link_libraries(mock_plugin PRIVATE ${FABRIC_LIBRARY} ${CMAKE_DL_LIBS})
    # The compiler adds the environment's folder as an RPATH, which would come before LD_LIBRARY_PATH.
    target_link_options(mock_plugin PRIVATE LINKER:--enable-new-dtags)
    set_target_properties(mock_plugin PROPERTIES OUTPUT_NAME nccl-net
                          LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/mock_plugin)
    add_dependencies(trainer_on_mock_nccl mock_plugin)
  endif()
endif()
