find_package(simdjson REQUIRED)
trainer_library(report PUBLIC trainer_base PRIVATE nlohmann_json::nlohmann_json simdjson::simdjson)

# The page's style and script are compiled in.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page.css page.js)
file(READ page.css style)
file(READ page.js script)
file(CONFIGURE OUTPUT page_assets.inc @ONLY CONTENT [[
constexpr std::string_view page_style = R"asset(@style@)asset";
constexpr std::string_view page_script = R"asset(@script@)asset";
]])
target_include_directories(trainer_report PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
