pkg_check_modules(SODIUM REQUIRED IMPORTED_TARGET GLOBAL libsodium)
trainer_library(privacy PUBLIC trainer_state PRIVATE PkgConfig::SODIUM nlohmann_json::nlohmann_json)
