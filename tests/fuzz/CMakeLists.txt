# A project of its own, which scripts/fuzz.sh builds with Clang. It compiles only the sources that each parser needs.
cmake_minimum_required(VERSION 3.25)
project(trainer_fuzz LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(lib ${PROJECT_SOURCE_DIR}/../../lib)
find_package(nlohmann_json REQUIRED)
include_directories(${lib} ${PROJECT_SOURCE_DIR}/..)
add_compile_options(-O1 -g1 -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS)
add_link_options(-fsanitize=fuzzer,address,undefined)

add_library(base STATIC ${lib}/base/draft.cpp ${lib}/base/dtype.cpp ${lib}/base/error.cpp ${lib}/base/files.cpp
                        ${lib}/base/sizes.cpp)

# Builds NAME_fuzzer.cpp, with the other arguments as sources under lib. seeds.py makes its first inputs.
function(trainer_fuzzer name)
  list(TRANSFORM ARGN PREPEND ${lib}/)
  add_executable(${name}_fuzzer ${name}_fuzzer.cpp ${ARGN})
  target_link_libraries(${name}_fuzzer PRIVATE base nlohmann_json::nlohmann_json)
endfunction()

trainer_fuzzer(safetensors weights/safetensors.cpp weights/stored_tensor.cpp families/json_config.cpp)
trainer_fuzzer(torch_archive weights/torch_archive.cpp weights/pickle.cpp weights/zip_directory.cpp
               weights/stored_tensor.cpp)
trainer_fuzzer(megatron readers/megatron_reader.cpp)
file(GLOB jinja_sources RELATIVE ${lib} ${lib}/jinja/*.cpp)
trainer_fuzzer(jinja ${jinja_sources})
