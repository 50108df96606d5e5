#include "families/rotary.h"

#include <algorithm>
#include <cmath>

namespace trainer {

std::vector<float> rotary_periods(double base, int64_t width) {
  std::vector<float> periods;
  for (int64_t i = 0; i < width; i += 2)
    periods.push_back(std::pow(static_cast<float>(base), static_cast<float>(i) / static_cast<float>(width)));
  return periods;
}

std::vector<float> Rotary::frequencies_at(int64_t length) const {
  if (longest_short == 0 || length <= longest_short) return frequencies;
  if (!long_frequencies.empty()) return long_frequencies;
  // The length is a tensor in Transformers, so this is all fp32.
  const float growth =
      static_cast<float>(dynamic_factor) * static_cast<float>(length) / static_cast<float>(longest_short) -
      static_cast<float>(dynamic_factor - 1);
  const auto exponent = static_cast<float>(static_cast<double>(width) / static_cast<double>(width - 2));
  std::vector<float> grown = rotary_periods(static_cast<float>(base) * std::pow(growth, exponent), width);
  for (float& period : grown) period = 1 / period;
  return grown;
}

int64_t longest_short(std::span<const Rotary> rotaries) {
  return rotaries.empty() ? 0 : std::ranges::max_element(rotaries, {}, &Rotary::longest_short)->longest_short;
}

void append_rotary_rows(std::vector<float>& table, std::span<const Rotary> rotaries, Range positions, int64_t length) {
  const auto columns = static_cast<size_t>(rotary_columns(rotaries));
  size_t first = table.size();
  table.resize(first + positions.size() * columns);
  for (const Rotary& rotary : rotaries) {
    const std::vector<float> frequencies = rotary.frequencies_at(length);
    for (int64_t row = 0; row < positions.size(); ++row) {
      float* cosines = &table[first + row * columns];
      for (size_t i = 0; i < frequencies.size(); ++i) {
        const float angle = static_cast<float>(positions.begin + row) * frequencies[i];
        cosines[i] = std::cos(angle) * rotary.attention_factor;
        cosines[frequencies.size() + i] = std::sin(angle) * rotary.attention_factor;
      }
    }
    first += 2 * frequencies.size();
  }
}

std::vector<float> rotary_table(std::span<const Rotary> rotaries, int64_t length) {
  std::vector<float> table;
  for (const int64_t each : {rotary_rows(rotaries, length) - length, length})
    append_rotary_rows(table, rotaries, {0, each}, each);
  return table;
}

int64_t rotary_rows(std::span<const Rotary> rotaries, int64_t length) {
  return length + (length > longest_short(rotaries) ? longest_short(rotaries) : 0);
}

int64_t rotary_columns(std::span<const Rotary> rotaries) {
  return rotaries.empty() ? 0 : 2 * std::ssize(rotaries) * std::ssize(rotaries.front().frequencies);
}

}  // namespace trainer
