#include <algorithm>

#include "base/error.h"
#include "base/sizes.h"
#include "data/characters.h"
#include "data/rows.h"
#include "data/text_stream.h"

namespace trainer {
namespace {

constexpr size_t most_columns = 100'000;

bool is_blank(std::string_view cell) { return trimmed(cell).empty(); }

/// RFC 4180, with a header row and the separator that the header uses.
class CsvReader final : public RowReader {
 public:
  CsvReader(const fs::path& path, const WantedFields& wanted) : stream_(path) {
    choose_separator(wanted);
    if (!read_filled_cells()) return;
    for (const std::string& name : cells_) {
      const bool is_wanted = std::ranges::any_of(wanted.names, [&](const auto& w) { return same_name(w, name); });
      if (is_wanted && std::ranges::count(cells_, name) > 1) {
        fail(std::format("the header has the column {} twice; rename one", excerpt(name)));
      }
      append_json_string(keys_.emplace_back(), name);
      wanted_.push_back(is_wanted);
    }
    const auto is_spaced = [](const std::string& name) { return name.starts_with(' '); };
    spaced_ = cells_.size() > 1 && std::all_of(cells_.begin() + 1, cells_.end(), is_spaced);
    named_columns_ = std::find_if_not(cells_.rbegin(), cells_.rend(), is_blank).base() - cells_.begin();
  }

  std::optional<Row> next() override {
    if (!read_filled_cells()) return std::nullopt;
    while (cells_.size() > keys_.size() && is_blank(cells_.back())) cells_.pop_back();
    if (cells_.size() > keys_.size() || cells_.size() < named_columns_) {
      fail(
          std::format("this row has {} cells but the header has {}; the header must come first, and a cell with {} "
                      "or a line break must be in double quotes",
                      cells_.size(), keys_.size(), separator_ == '\t' ? "a tab" : excerpt({&separator_, 1})));
    }
    Row row{.line = line_, .number = ++rows_};
    for (size_t i = 0; i < cells_.size(); ++i) {
      row.content.append(i == 0 ? "{" : ",").append(keys_[i]).append(":");
      append_json_string(row.content, wanted_[i] ? std::string_view(cells_[i]) : "");
    }
    row.content += '}';
    return row;
  }

 private:
  [[noreturn]] void fail(std::string_view problem) const {
    throw InputError("{}:{}: {}", stream_.path().string(), line_, problem);
  }

  /// Takes Excel's "sep=;" line if there is one; else the separator that stands beside a wanted name in the header.
  void choose_separator(const WantedFields& wanted) {
    const std::string_view start = stream_.peek();
    if (start.size() > 5 && start.starts_with("sep=") && start[5] == '\n') {
      separator_ = start[4];
      stream_.skip(6);
      return;
    }
    std::string_view header = start.substr(std::min(start.find_first_not_of(" \t\n,;"), start.size()));
    header = header.substr(0, header.find('\n'));
    separator_ = format_extension(stream_.path()) == ".tsv" ? '\t' : ',';
    for (const char candidate : {separator_, '\t', ';', '|', ','}) {
      for (size_t at = 0; at <= header.size();) {
        std::string name(header.substr(at, header.find(candidate, at) - at));
        at += name.size() + 1;
        std::erase(name, '"');
        if (std::ranges::none_of(wanted.names, [&](const auto& w) { return same_name(w, name); })) continue;
        separator_ = candidate;
        return;
      }
    }
  }

  bool read_filled_cells() {
    while (!stream_.peek().empty()) {
      cells_.clear();
      line_ = stream_.line();
      row_size_ = 0;
      while (read_cell() == separator_) {
        if (cells_.size() == most_columns) fail(std::format("this row has over {} cells", format_count(most_columns)));
      }
      if (!std::ranges::all_of(cells_, is_blank)) return true;
    }
    return false;
  }

  /// Appends a cell, and returns what ended it: the separator or "\n".
  char read_cell() {
    if (spaced_ && !cells_.empty() && stream_.peek().starts_with(' ')) stream_.skip(1);
    std::string& cell = cells_.emplace_back();
    const auto ends_cell = [this](char c) { return c == separator_ || c == '\n'; };
    char end = copy_until(cell, [&](char c) { return c != ' '; }).value_or('\n');
    if (end == '"') {
      read_quoted(cell);
      std::string rest;
      end = copy_until(rest, ends_cell).value_or('\n');
      if (!is_blank(rest)) {
        fail(std::format("{} follows a closing quote; inside quotes, write a quote twice", excerpt(rest)));
      }
    } else {
      end = copy_until(cell, ends_cell).value_or('\n');
    }
    if (!stream_.peek().empty()) stream_.skip(1);
    return end;
  }

  void read_quoted(std::string& cell) {
    cell.clear();
    while (true) {
      stream_.skip(1);
      if (!copy_until(cell, [](char c) { return c == '"'; })) fail("a quote opened in this row is never closed");
      stream_.skip(1);
      if (!stream_.peek().starts_with('"')) return;
      cell += '"';
    }
  }

  /// Copies what comes before the first character that `stops`, and returns that character if there is one.
  template <class Predicate>
  std::optional<char> copy_until(std::string& cell, Predicate stops) {
    for (std::string_view rest = stream_.peek(); !rest.empty(); rest = stream_.peek()) {
      const size_t size = std::ranges::find_if(rest, stops) - rest.begin();
      row_size_ += static_cast<int64_t>(size) + 1;
      if (row_size_ > largest_row) {
        fail(std::format("this row is larger than {}; split it, or close its open quote", format_bytes(largest_row)));
      }
      cell += rest.substr(0, size);
      stream_.skip(size);
      if (size < rest.size()) return rest[size];
    }
    return std::nullopt;
  }

  TextStream stream_;
  char separator_ = ',';
  bool spaced_ = false;            ///< the header has a space after each separator, so that space is no part of a cell
  std::vector<std::string> keys_;  ///< the header, as JSON strings
  std::vector<bool> wanted_;
  size_t named_columns_ = 0;  ///< the columns up to the last that has a name
  std::vector<std::string> cells_;
  int64_t line_ = 1;
  int64_t row_size_ = 0;
  int64_t rows_ = 0;
};

}  // namespace

std::unique_ptr<RowReader> open_csv(const fs::path& path, const WantedFields& wanted) {
  return std::make_unique<CsvReader>(path, wanted);
}

}  // namespace trainer
