#pragma once

#include <format>
#include <string>

namespace trainer {

std::string vformat_text(std::string_view pattern, std::format_args arguments);

/// std::format, but compiled once. Inline, it takes over a second in every file that calls it.
template <class... Args>
std::string format_text(std::format_string<Args...> pattern, Args&&... args) {
  return vformat_text(pattern.get(), std::make_format_args(args...));
}

}  // namespace trainer
