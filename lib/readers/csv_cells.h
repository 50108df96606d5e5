#pragma once

#include <optional>
#include <string>
#include <vector>

#include "readers/text_stream.h"

namespace trainer {

/// What a double quote at the start of a cell is.
enum class Quotes {
  enclose,  ///< as in RFC 4180
  literal,  ///< a part of the text, as in the tab-separated files that no CSV library wrote
};

/// Cuts a file into rows of cells, and passes over rows that are blank.
class CsvCells {
 public:
  /// Traces of how the file was written, in what has been read so far.
  struct Traces {
    bool opening_quote = false;  ///< a cell starts with a quote
    bool doubled_quote = false;  ///< an enclosed cell holds one
    bool bare_quote = false;     ///< a cell that is not enclosed holds one
  };

  CsvCells(const fs::path& path, const DataConfig& config) : stream(path, config) {}

  /// False at the end of the file.
  bool read_row();

  /// An InputError that names the line of the row.
  [[noreturn]] void fail(std::string_view problem) const;

  TextStream stream;
  char separator = ',';
  Quotes quotes = Quotes::enclose;
  bool spaced = false;  ///< a space after each separator is no part of a cell

  std::vector<std::string> cells;  ///< of the latest row
  std::vector<bool> enclosed;      ///< for each of them
  int64_t line = 1;                ///< on which it starts
  Traces traces;

 private:
  char read_cell();
  void read_enclosed(std::string& cell);
  template <class Predicate>
  std::optional<char> copy_until(std::string& cell, Predicate stops);

  int64_t row_size_ = 0;
};

}  // namespace trainer
