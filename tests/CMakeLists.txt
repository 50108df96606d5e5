find_package(Catch2 3 REQUIRED)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(test_support STATIC ${support_sources})
target_include_directories(test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(test_support PUBLIC trainer_base Catch2::Catch2)

# Builds the C++ files of tests/NAME into the program test_NAME, which tests the library of that name.
# Tests are compiled without optimisation, which is several times faster; the code under test is optimised.
function(trainer_test name)
  file(GLOB sources CONFIGURE_DEPENDS ${name}/*_test.cpp)
  if(sources)
    add_executable(test_${name} ${sources})
    target_compile_options(test_${name} PRIVATE -O0)
    target_link_libraries(test_${name} PRIVATE trainer_${name} test_support Catch2::Catch2WithMain ${ARGN})
  endif()
endfunction()

foreach(name apps base config hub jinja text data report device comm model state checkpoint schedule privacy output)
  trainer_test(${name})
endforeach()
add_subdirectory(apps)
add_subdirectory(hub)

add_executable(text_driver text/driver.cpp)
target_link_libraries(text_driver PRIVATE trainer_text nlohmann_json::nlohmann_json)

# Builds tests/FOLDER/NAME.cpp into a program through which Python tests reach the library FOLDER.
function(trainer_probe folder name)
  add_executable(${name} ${folder}/${name}.cpp)
  target_include_directories(${name} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_compile_options(${name} PRIVATE -O0)
  target_link_libraries(${name} PRIVATE trainer_${folder} nlohmann_json::nlohmann_json)
endfunction()

trainer_probe(comm watchdog_probe)
trainer_probe(jinja render_probe)
trainer_probe(model description_probe)
trainer_probe(checkpoint weights_probe)

# The GPU's drivers run on host threads, under the sanitizers. CUDA cannot start in AddressSanitizer's address space.
trainer_test(kernels trainer_self_test)
target_sources(test_kernels PRIVATE kernels/host_block.cpp)
set_source_files_properties(kernels/fp8_test.cpp PROPERTIES COMPILE_OPTIONS "-idirafter;${TORCH_INCLUDE}")
if(TRAINER_SANITIZERS AND NOT TRAINER_CUDA)
  set_source_files_properties(kernels/host_block.cpp kernels/attention_test.cpp PROPERTIES COMPILE_OPTIONS
                              "-fsanitize=address,undefined;-fno-sanitize-recover=all")
  target_link_options(test_kernels PRIVATE -fsanitize=address,undefined)
endif()

file(GLOB train_sources CONFIGURE_DEPENDS train/*.cpp)
add_executable(test_train ${train_sources})
target_compile_options(test_train PRIVATE -O0)
target_link_libraries(test_train PRIVATE trainer_train test_support PkgConfig::SODIUM)
