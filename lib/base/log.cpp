#include "base/log.h"

#include <spdlog/logger.h>
#include <spdlog/pattern_formatter.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <unistd.h>

#include <mutex>

#include "base/credentials.h"
#include "base/terminal.h"

namespace trainer {
namespace {

constexpr std::string_view erase_line = "\r\x1b[K";

/// Standard error, which messages share with the status line.
struct Screen {
  Screen() {
    logger.set_formatter(std::make_unique<spdlog::pattern_formatter>("%v", spdlog::pattern_time_type::utc, ""));
  }

  bool speaks() const { return logger.should_log(spdlog::level::info); }

  std::mutex mutex;
  spdlog::logger logger{"trainer", std::make_shared<spdlog::sinks::stderr_sink_mt>()};
  std::string status;  ///< as it is drawn
};

Screen& screen() {
  static Screen instance;
  return instance;
}

spdlog::level::level_enum translated(log::Level level) {
  return level == log::Level::info      ? spdlog::level::info
         : level == log::Level::warning ? spdlog::level::warn
                                        : spdlog::level::err;
}

}  // namespace

void log::write(Level level, std::string_view message) {
  const char* prefix = level == Level::info ? "" : level == Level::warning ? "warning: " : "error: ";
  Screen& out = screen();
  const std::scoped_lock lock(out.mutex);
  // The error of a rank that is otherwise silent lands on the leader's status line.
  const bool covers = !out.status.empty() || (!out.speaks() && terminal::columns() > 0);
  if (level == Level::error) out.status.clear();
  out.logger.log(translated(level), format_text("{}{}{}\n{}", covers ? erase_line : "", prefix,
                                                terminal::printable(without_credentials(message), "\n\t"), out.status));
}

void log::set_level(Level level) { screen().logger.set_level(translated(level)); }

void terminal::show_status(std::string_view line) {
  Screen& out = screen();
  if (!out.speaks() || columns() == 0) return;
  const std::scoped_lock lock(out.mutex);
  // mpirun passes on whole lines only, so there the status ends with a step up and a line feed. It must never wrap.
  const char* ending = ::isatty(STDERR_FILENO) != 0 ? "" : "\r\x1b[A\n";
  const std::string drawn = format_text("{}\x1b[?7l{}\x1b[?7h{}", erase_line, printable(line), ending);
  out.status = line.empty() ? "" : drawn;
  out.logger.log(spdlog::level::info, drawn);
}

}  // namespace trainer
