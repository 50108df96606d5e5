#include "base/error.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

namespace trainer {

std::string vformat_text(std::string_view pattern, std::format_args arguments) {
  return std::vformat(pattern, arguments);
}
namespace {

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t best = std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter != b[j - 1] ? 1 : 0)});
      diagonal = std::exchange(row[j], best);
    }
  }
  return row.back();
}

}  // namespace

void broken_invariant(const char* what, const std::source_location& where) {
  const std::string_view file = where.file_name();
  throw Error("internal error at {}:{}: expected that {}", file.substr(file.rfind('/') + 1), where.line(), what);
}

std::string nearest(std::string_view word, std::span<const std::string> candidates) {
  constexpr size_t longest_compared = 256;
  word = word.substr(0, longest_compared);
  const auto best = std::ranges::min_element(candidates, {}, [&](const auto& c) { return edit_distance(word, c); });
  return best == candidates.end() ? "" : *best;
}

std::string list_of(std::span<const std::string> items, std::string_view conjunction) {
  std::string text;
  for (size_t i = 0; i < items.size(); ++i) {
    if (i > 0) text += i + 1 < items.size() ? ", " : format_text(" {} ", conjunction);
    text += items[i];
  }
  return text;
}

}  // namespace trainer
