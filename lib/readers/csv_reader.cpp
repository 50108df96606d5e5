#include <algorithm>
#include <ranges>

#include "base/error.h"
#include "readers/characters.h"
#include "readers/csv_cells.h"
#include "readers/formats.h"
#include "readers/rows.h"

namespace trainer {
namespace {

bool is_wanted(std::string_view name, const WantedFields& wanted) {
  return std::ranges::any_of(wanted.all_names(), [&](const std::string& each) { return same_name(each, name); });
}

/// The separator that stands beside a wanted name in `line`, if there is such a name.
std::optional<char> separator_in(std::string_view line, char likeliest, const WantedFields& wanted) {
  for (const char candidate : {likeliest, '\t', ';', '|', ','}) {
    for (const auto part : std::views::split(line, candidate)) {
      std::string name(part.begin(), part.end());
      std::erase(name, '"');
      if (is_wanted(name, wanted)) return candidate;
    }
  }
  return std::nullopt;
}

/// A header row, and rows that fit it, with the separator that the header uses.
class CsvReader final : public RowReader {
 public:
  CsvReader(const fs::path& path, const WantedFields& wanted, const DataConfig& config, Quotes quotes)
      : file_(path, config) {
    file_.separator = format_of(path, config) == DataFormat::tsv ? '\t' : ',';
    file_.quotes = quotes;
    choose_separator(wanted);
    if (!file_.read_row()) return;
    const std::vector<std::string>& cells = file_.cells;
    wanted_ = wanted.among(cells);
    for (const std::string& name : cells) {
      if (wanted_[keys_.size()] && std::ranges::count(cells, name) > 1) {
        file_.fail(format_text("the header has the column {} twice; rename one", excerpt(name)));
      }
      append_json_string(keys_.emplace_back(), name);
    }
    const auto is_spaced = [](const std::string& name) { return name.starts_with(' '); };
    file_.spaced = cells.size() > 1 && std::all_of(cells.begin() + 1, cells.end(), is_spaced);
    named_columns_ = std::find_if_not(cells.rbegin(), cells.rend(), is_blank).base() - cells.begin();
  }

  std::optional<Row> next() override {
    if (!read_row()) return std::nullopt;
    Row row{.line = file_.line, .number = ++rows_};
    for (size_t i = 0; i < file_.cells.size(); ++i) {
      row.content.append(i == 0 ? "{" : ",").append(keys_[i]).append(":");
      append_json_string(row.content, wanted_[i] ? std::string_view(file_.cells[i]) : "");
    }
    row.content += '}';
    return row;
  }

  bool read_row() {
    if (!file_.read_row()) return false;
    std::vector<std::string>& cells = file_.cells;
    while (cells.size() > keys_.size() && is_blank(cells.back())) cells.pop_back();
    if (cells.size() <= keys_.size() && cells.size() >= named_columns_) return true;
    file_.fail(
        format_text("this row has {} cells but the header has {}; the header must come first, and a cell with {} "
                    "or a line break must be in double quotes",
                    cells.size(), keys_.size(), file_.separator == '\t' ? "a tab" : excerpt({&file_.separator, 1})));
  }

  const CsvCells& file() const { return file_; }

  /// Whether literal quotes would make another row of the latest, in the columns that are read.
  bool hangs_on_quotes() const {
    for (size_t i = 0; i < file_.cells.size(); ++i) {
      if (file_.enclosed[i] && (wanted_[i] || file_.cells[i].find_first_of("\t\n") != std::string::npos)) return true;
    }
    return false;
  }

 private:
  /// Takes Excel's "sep=;" line if there is one; else the separator that stands beside a wanted name in the header.
  void choose_separator(const WantedFields& wanted) {
    constexpr int most_title_lines = 20;
    std::string_view rest = file_.stream.peek();
    if (rest.size() > 5 && rest.starts_with("sep=") && rest[5] == '\n') {
      file_.separator = rest[4];
      file_.stream.skip(6);
      return;
    }
    const std::string_view start = rest;
    rest.remove_prefix(std::min(rest.find_first_not_of(" \t\n,;"), rest.size()));
    for (int passed = 0; passed <= most_title_lines && !rest.empty(); ++passed) {
      const std::string_view line = rest.substr(0, rest.find('\n'));
      if (const std::optional<char> separator = separator_in(line, file_.separator, wanted)) {
        file_.separator = *separator;
        if (passed == 0 || std::count(start.begin(), line.begin(), '"') % 2 == 1) return;
        file_.fail(format_text("the header must come first, but it is on line {}; remove the title or notes above it",
                               std::count(start.begin(), line.begin(), '\n') + 1));
      }
      rest.remove_prefix(std::min(line.size() + 1, rest.size()));
    }
  }

  CsvCells file_;
  std::vector<std::string> keys_;  ///< the header, as JSON strings
  std::vector<bool> wanted_;
  size_t named_columns_ = 0;  ///< the columns up to the last that has a name
  int64_t rows_ = 0;
};

/// What comes of reading a whole file in one way.
struct Reading {
  int64_t lines = 0;  ///< up to the first row that does not fit
  bool fits = false;
  bool quotes_header = false;
  CsvCells::Traces traces;
  std::optional<int64_t> first_doubt;  ///< a line that the other way would read otherwise
};

Reading try_reading(const fs::path& path, const WantedFields& wanted, const DataConfig& config, Quotes quotes) {
  Reading reading;
  try {
    CsvReader reader(path, wanted, config, quotes);
    reading.quotes_header = reader.file().traces.opening_quote;
    while (reader.read_row()) {
      reading.lines = reader.file().line;
      if (!reading.first_doubt && reader.hangs_on_quotes()) reading.first_doubt = reading.lines;
    }
    reading.traces = reader.file().traces;
    reading.fits = true;
  } catch (const InputError&) {
    reading.fits = false;
  }
  return reading;
}

/// A CSV library encloses every cell that holds a quote, and doubles that quote. Other programs write cells as they
/// are.
Quotes quotes_of_tsv(const fs::path& path, const WantedFields& wanted, const DataConfig& config) {
  const Reading literal = try_reading(path, wanted, config, Quotes::literal);
  if (literal.fits && !literal.traces.opening_quote) return Quotes::literal;
  const Reading enclosed = try_reading(path, wanted, config, Quotes::enclose);
  if (literal.fits != enclosed.fits) return literal.fits ? Quotes::literal : Quotes::enclose;
  if (!literal.fits) return literal.lines > enclosed.lines ? Quotes::literal : Quotes::enclose;

  const bool by_library = enclosed.quotes_header || enclosed.traces.doubled_quote;
  if (by_library != enclosed.traces.bare_quote) return by_library ? Quotes::enclose : Quotes::literal;
  if (!enclosed.first_doubt || enclosed.quotes_header) return Quotes::enclose;
  if (config.format) return Quotes::literal;
  throw SettingError("data.format",
                     "is auto, and at {}:{} a cell starts with a quote, which may enclose it or belong to its text; "
                     "set it to csv for the first, or to tsv to read such cells as they are written",
                     path.string(), *enclosed.first_doubt);
}

}  // namespace

std::unique_ptr<RowReader> open_csv(const fs::path& path, const WantedFields& wanted, const DataConfig& config) {
  const bool is_tsv = format_of(path, config) == DataFormat::tsv && !config.is_version_1() &&
                      CsvReader(path, wanted, config, Quotes::literal).file().separator == '\t';
  return std::make_unique<CsvReader>(path, wanted, config,
                                     is_tsv ? quotes_of_tsv(path, wanted, config) : Quotes::enclose);
}

}  // namespace trainer
