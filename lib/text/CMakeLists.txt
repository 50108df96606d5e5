find_package(simdjson REQUIRED)
pkg_check_modules(text_libraries REQUIRED IMPORTED_TARGET libpcre2-8 libutf8proc>=2.10 libxxhash)
find_library(SENTENCEPIECE_LIBRARY sentencepiece REQUIRED)
trainer_library(text PUBLIC trainer_base
  PRIVATE PkgConfig::text_libraries ${SENTENCEPIECE_LIBRARY} simdjson::simdjson nlohmann_json::nlohmann_json)
