#include "base/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

namespace trainer::log {
namespace {

spdlog::logger& logger() {
  static spdlog::logger instance = [] {
    spdlog::logger made("trainer", std::make_shared<spdlog::sinks::stderr_sink_mt>());
    made.set_pattern("%v");
    return made;
  }();
  return instance;
}

spdlog::level::level_enum translated(Level level) {
  return level == Level::info      ? spdlog::level::info
         : level == Level::warning ? spdlog::level::warn
                                   : spdlog::level::err;
}

}  // namespace

void write(Level level, std::string_view message) {
  const char* prefix = level == Level::info ? "" : level == Level::warning ? "warning: " : "error: ";
  logger().log(translated(level), std::format("{}{}", prefix, message));
}

void set_level(Level level) { logger().set_level(translated(level)); }

}  // namespace trainer::log
