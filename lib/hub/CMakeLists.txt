find_package(CURL 7.85 REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
trainer_library(hub PUBLIC trainer_base PRIVATE CURL::libcurl OpenSSL::Crypto nlohmann_json::nlohmann_json)
