#include "config/spelling.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <span>

#include "base/format.h"

namespace trainer {
namespace {

constexpr double largest_exact = 0x1p53;

struct Unit {
  std::string_view name;
  double factor;
};

/// The whole of `text` as a T.
template <class T>
std::optional<T> parse_all(std::string_view text) {
  std::string digits(text.substr(text.starts_with('+') ? 1 : 0));
  if (!digits.starts_with('_')) std::erase(digits, '_');
  T value{};
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  return error == std::errc{} && end == digits.data() + digits.size() ? std::optional(value) : std::nullopt;
}

/// Takes a number and the unit after it from the front of `text`, and returns their product.
std::optional<double> take_quantity(std::string_view& text, std::span<const Unit> units) {
  const auto take = [&](std::string_view characters) {
    const std::string_view taken = text.substr(0, text.find_first_not_of(characters));
    text.remove_prefix(std::min(text.find_first_not_of(' ', taken.size()), text.size()));
    return taken;
  };
  const auto number = parse_number(take("0123456789._e+-"));
  const auto unit = std::ranges::find(units, take("abcdefghijklmnopqrstuvwxyz"), &Unit::name);
  if (!number || *number < 0 || unit == units.end()) return std::nullopt;
  return *number * unit->factor;
}

std::optional<int64_t> parse_size(std::string_view text, std::span<const Unit> units) {
  const std::string lower = lower_case(text);
  std::string_view rest = lower;
  const auto size = take_quantity(rest, units);
  if (!size || !rest.empty() || *size < 1 || *size > largest_exact) return std::nullopt;
  return std::llround(*size);
}

}  // namespace

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return lower;
}

std::optional<double> parse_number(std::string_view text) {
  const auto value = parse_all<double>(text);
  return value && std::isfinite(*value) ? value : std::nullopt;
}

std::string spell_number(double value) {
  if (value == std::floor(value) && std::abs(value) < largest_exact) return format_text("{:.0f}", value);
  std::string shortest = format_text("{}", value);
  const size_t e = shortest.find('e');
  if (e == std::string::npos) return shortest;
  return format_text("{}{}e{:+}", shortest.substr(0, e), shortest.find('.') == std::string::npos ? ".0" : "",
                     std::stoi(shortest.substr(e + 1)));
}

std::optional<uint64_t> parse_whole(std::string_view text) {
  if (const auto exact = parse_all<uint64_t>(text)) return exact;
  const auto value = parse_number(text);
  if (!value || *value < 0 || *value >= largest_exact || *value != std::floor(*value)) return std::nullopt;
  return static_cast<uint64_t>(*value);
}

std::optional<double> parse_duration(std::string_view text) {
  constexpr auto units = std::to_array<Unit>({{"d", 86400}, {"h", 3600}, {"m", 60}, {"min", 60}, {"s", 1}});
  const std::string lower = lower_case(text);
  double seconds = 0;
  for (std::string_view rest = lower; !rest.empty();) {
    const auto part = take_quantity(rest, units);
    if (!part) return std::nullopt;
    seconds += *part;
  }
  constexpr double century = 100 * 365.25 * 86400;  // a clock's nanoseconds overflow at three
  return seconds > 0 && seconds < century ? std::optional(seconds) : std::nullopt;
}

std::string spell_duration(double seconds) {
  if (seconds != std::floor(seconds)) return spell_number(seconds) + "s";
  const auto whole = static_cast<int64_t>(seconds);
  const auto part = [](int64_t count, char unit) { return count > 0 ? format_text("{}{}", count, unit) : ""; };
  return part(whole / 3600, 'h') + part(whole / 60 % 60, 'm') + part(whole % 60, 's');
}

std::optional<int64_t> parse_bytes(std::string_view text) {
  // clang-format off
  constexpr auto units = std::to_array<Unit>({
      {"", 1}, {"b", 1}, {"kb", 1e3}, {"mb", 1e6}, {"gb", 1e9}, {"tb", 1e12},
      {"k", 0x1p10}, {"m", 0x1p20}, {"g", 0x1p30}, {"t", 0x1p40},
      {"kib", 0x1p10}, {"mib", 0x1p20}, {"gib", 0x1p30}, {"tib", 0x1p40}});
  // clang-format on
  if (const auto bare = parse_number(text); bare && *bare < 0x1p20) return std::nullopt;
  return parse_size(text, units);
}

std::string spell_bytes(int64_t bytes) {
  constexpr std::array names{"B", "KiB", "MiB", "GiB", "TiB"};
  size_t unit = 0;
  for (; bytes % 1024 == 0 && unit + 1 < names.size(); ++unit) bytes /= 1024;
  return format_text("{}{}", bytes, names[unit]);
}

std::optional<int64_t> parse_count(std::string_view text) {
  constexpr auto units = std::to_array<Unit>({{"", 1}, {"k", 1e3}, {"m", 1e6}, {"b", 1e9}, {"g", 1e9}});
  return parse_size(text, units);
}

}  // namespace trainer
