#include "readers/csv_cells.h"

#include <algorithm>

#include "base/error.h"
#include "base/sizes.h"
#include "readers/characters.h"
#include "readers/rows.h"

namespace trainer {

void CsvCells::fail(std::string_view problem) const {
  throw InputError("{}:{}: {}", stream.path().string(), line, problem);
}

/// Copies what comes before the first character that `stops`, and returns that character if there is one.
template <class Predicate>
std::optional<char> CsvCells::copy_until(std::string& cell, Predicate stops) {
  for (std::string_view rest = stream.peek(); !rest.empty(); rest = stream.peek()) {
    const size_t size = std::ranges::find_if(rest, stops) - rest.begin();
    row_size_ += static_cast<int64_t>(size) + 1;
    if (row_size_ > largest_row) {
      fail(format_text("this row is larger than {}; split it, or close its open quote", format_bytes(largest_row)));
    }
    cell += rest.substr(0, size);
    stream.skip(size);
    if (size < rest.size()) return rest[size];
  }
  return std::nullopt;
}

bool CsvCells::read_row() {
  constexpr size_t most_columns = 100'000;
  while (!stream.peek().empty()) {
    cells.clear();
    enclosed.clear();
    line = stream.line();
    row_size_ = 0;
    while (read_cell() == separator) {
      if (cells.size() == most_columns) fail(format_text("this row has over {} cells", format_count(most_columns)));
    }
    if (!std::ranges::all_of(cells, is_blank)) return true;
  }
  return false;
}

/// Appends a cell, and returns what ended it: the separator or "\n".
char CsvCells::read_cell() {
  if (spaced && !cells.empty() && stream.peek().starts_with(' ')) stream.skip(1);
  std::string& cell = cells.emplace_back();
  const auto ends_cell = [this](char c) { return c == separator || c == '\n'; };
  char end = copy_until(cell, [&](char c) { return c != ' '; }).value_or('\n');
  traces.opening_quote = traces.opening_quote || end == '"';
  enclosed.push_back(end == '"' && quotes == Quotes::enclose);
  if (enclosed.back()) {
    read_enclosed(cell);
    std::string rest;
    end = copy_until(rest, ends_cell).value_or('\n');
    if (!is_blank(rest)) {
      fail(format_text("{} follows a closing quote; inside quotes, write a quote twice", excerpt(rest)));
    }
  } else {
    end = copy_until(cell, ends_cell).value_or('\n');
    traces.bare_quote = traces.bare_quote || cell.find('"') != std::string::npos;
  }
  if (!stream.peek().empty()) stream.skip(1);
  return end;
}

void CsvCells::read_enclosed(std::string& cell) {
  cell.clear();
  while (true) {
    stream.skip(1);
    if (!copy_until(cell, [](char c) { return c == '"'; })) fail("a quote opened in this row is never closed");
    stream.skip(1);
    if (!stream.peek().starts_with('"')) return;
    traces.doubled_quote = true;
    cell += '"';
  }
}

}  // namespace trainer
