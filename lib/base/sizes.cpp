#include "base/sizes.h"

#include <array>
#include <cmath>

#include "base/format.h"

namespace trainer {

std::string format_bytes(int64_t bytes) {
  constexpr std::array units{"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
  auto value = static_cast<double>(bytes);
  size_t unit = 0;
  for (; std::abs(value) >= 1024 && unit + 1 < units.size(); ++unit) value /= 1024;
  const int decimals = unit == 0 || value >= 100 ? 0 : value >= 10 ? 1 : 2;
  return format_text("{:.{}f} {}", value, decimals, units[unit]);
}

std::string format_count(int64_t count) {
  std::string text = std::to_string(count);
  const int first_digit = count < 0 ? 1 : 0;
  for (auto at = std::ssize(text) - 3; at > first_digit; at -= 3) text.insert(at, ",");
  return text;
}

std::string format_duration(double seconds) {
  if (seconds < 59.95) return format_text("{:.1f}s", seconds);
  const int64_t whole = std::llround(seconds);
  if (whole < 3600) return format_text("{}m{:02}s", whole / 60, whole % 60);
  return format_text("{}h{:02}m", whole / 3600, whole / 60 % 60);
}

}  // namespace trainer
