#pragma once

#include <string_view>
#include "base/format.h"

/// Messages for the user, on standard error.
namespace trainer::log {

enum class Level { info, warning, error };

void write(Level level, std::string_view message);

/// Drops messages below `level`. Every rank but the first is set to `error`, so that a run speaks with one voice.
void set_level(Level level);

template <class... Args>
void info(std::format_string<Args...> format, Args&&... args) {
  write(Level::info, format_text(format, std::forward<Args>(args)...));
}

template <class... Args>
void warning(std::format_string<Args...> format, Args&&... args) {
  write(Level::warning, format_text(format, std::forward<Args>(args)...));
}

}  // namespace trainer::log
