#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

/// Quantities as people write them. Letter case does not matter. Each `spell` function writes text that its `parse`
/// function reads back exactly.
namespace trainer {

std::string lower_case(std::string_view text);

/// A finite number: "0.5", "2e-5", "10_000".
std::optional<double> parse_number(std::string_view text);
/// "5.0e-5", with the point that YAML 1.1 readers need to see a number.
std::string spell_number(double value);

/// A whole number from 0 up: "1000", "1e3", "1_000".
std::optional<uint64_t> parse_whole(std::string_view text);

/// Seconds above 0, from "90s", "1.5h" or "3h50m". A number with no unit is no duration.
std::optional<double> parse_duration(std::string_view text);
std::string spell_duration(double seconds);

/// Bytes above 0, from "38GiB", "38G" (the same) or "40GB". A number with no unit counts only from 1 MiB on.
std::optional<int64_t> parse_bytes(std::string_view text);
std::string spell_bytes(int64_t bytes);

/// A count above 0, from "500M", "1.5B" or "5e8".
std::optional<int64_t> parse_count(std::string_view text);

}  // namespace trainer
