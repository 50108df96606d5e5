#include <simdjson.h>

#include <utility>

#include "base/error.h"
#include "base/sizes.h"
#include "readers/characters.h"
#include "readers/formats.h"
#include "readers/json_syntax.h"
#include "readers/rows.h"
#include "readers/text_stream.h"

namespace trainer {
namespace {

constexpr size_t longest_whole_text = 1 << 20;

/// Finds where the objects of a JSON array or of JSON Lines begin and end. Parsing them is left to other threads.
class JsonReader final : public RowReader {
 public:
  JsonReader(const fs::path& path, const WantedFields& wanted, const DataConfig& config) : stream_(path, config) {
    if (!wanted.streamed.empty()) append_json_string(streamed_key_, wanted.streamed);
    in_array_ = next_symbol() == '[';
    if (in_array_) stream_.skip(1);
    one_line_each_ = !in_array_ && format_of(path, config) == DataFormat::jsonl;
  }

  std::optional<Row> next() override {
    if (depth_ == 0 && !start_row()) return std::nullopt;
    do {
      if (std::ssize(row_.content) > largest_row) {
        fail(format_text("is larger than {}; split it, or close its open bracket", format_bytes(largest_row)));
      }
      if (stream_.peek().empty()) fail("is not closed at the end of the file");
      if (!in_string_) {
        copy_structure();
        continue;
      }
      copy_string();
      if (is_streamed_ && row_.content.size() - string_start_ > longest_whole_text) row_.kind = Row::Kind::remainder;
      if (is_streamed_ && row_.kind == Row::Kind::remainder) return take_piece();
    } while (depth_ > 0);
    return Row{.kind = row_.kind, .content = std::move(row_.content), .line = row_.line, .number = row_.number};
  }

 private:
  [[noreturn]] void fail(std::string_view problem) const {
    throw InputError("{} {}", place_of(stream_.path(), row_), problem);
  }

  [[noreturn]] void expected(std::string_view what) {
    const std::string_view rest = stream_.peek();
    throw InputError("{}:{}: expected {} but found {}", stream_.path().string(), stream_.line(), what,
                     rest.empty() ? "the end of the file" : excerpt(rest.substr(0, rest.find('\n'))));
  }

  /// Skips white space, and the byte order marks that joining files leaves.
  std::optional<char> next_symbol() {
    for (std::string_view rest = stream_.peek(); !rest.empty(); rest = stream_.peek()) {
      const size_t space = rest.starts_with(byte_order_mark) ? byte_order_mark.size() : rest.find_first_not_of(" \t\n");
      if (space == 0) return rest[0];
      stream_.skip(std::min(space, rest.size()));
    }
    return std::nullopt;
  }

  bool start_row() {
    if (in_array_ && row_.number > 0 && next_symbol() != ']') {
      if (next_symbol() != ',') expected("a comma or the ] that closes the array");
      stream_.skip(1);
    }
    if (in_array_ && next_symbol() == ']') {
      stream_.skip(1);
      in_array_ = false;
      if (next_symbol()) expected("nothing after the array");
    }
    if (!in_array_ && !next_symbol()) return false;
    if (next_symbol() != '{') expected(R"(a row, which is a JSON object such as {"text": "..."},)");
    row_ = {.line = stream_.line(), .number = row_.number + 1};
    return true;
  }

  /// Copies up to the start of a string or the end of the row.
  void copy_structure() {
    const std::string_view rest = stream_.peek();
    size_t size = 0;
    do {
      const char c = rest[size++];
      if (c == '\n' && one_line_each_) fail("is not closed at the end of its line; JSON Lines has one object a line");
      if (c == '{' || c == '[') ++depth_;
      if (c == '}' || c == ']') --depth_;
      if (c == ':' || c == ',' || c == '{') in_value_ = c == ':';
      in_string_ = c == '"';
    } while (size < rest.size() && depth_ > 0 && !in_string_);
    copy(size);
    if (!in_string_) return;
    is_streamed_ = depth_ == 1 && in_value_ && after_streamed_key_ && row_.kind == Row::Kind::record;
    string_start_ = row_.content.size() - 1;
  }

  /// Copies up to the end of a string, or of the text at hand.
  void copy_string() {
    const std::string_view rest = stream_.peek();
    size_t end = rest.find('"');
    while (end != std::string_view::npos && is_escaped(rest, end)) end = rest.find('"', end + 1);
    in_string_ = end == std::string_view::npos;
    escape_open_ = in_string_ && is_escaped(rest, rest.size());
    const int64_t line = stream_.line();
    copy(in_string_ ? rest.size() : end + 1);
    if (stream_.line() != line) fail("has a string that is not closed on its line; write a line break as \\n");
    if (in_string_ || in_value_) return;
    after_streamed_key_ = same_name(std::string_view(row_.content).substr(string_start_), streamed_key_);
  }

  bool is_escaped(std::string_view rest, size_t at) const {
    const size_t other = rest.substr(0, at).find_last_not_of('\\');
    return (other == std::string_view::npos ? at + (escape_open_ ? 1 : 0) : at - other - 1) % 2 == 1;
  }

  void copy(size_t bytes) {
    row_.content += stream_.peek().substr(0, bytes);
    stream_.skip(bytes);
  }

  /// Moves the string read so far out of the row, except for an escape or a surrogate pair that may be incomplete.
  Row take_piece() {
    const std::string_view text = std::string_view(row_.content).substr(string_start_ + 1);
    size_t size = text.size() - 1;
    if (in_string_) {
      constexpr size_t pair_size = 12;
      size = text.find('\\');
      while (size != std::string_view::npos && size + pair_size <= text.size()) {
        const bool opens_pair = text[size + 1] == 'u' && (text[size + 2] | 0x20) == 'd' && text[size + 3] >= '8';
        size = text.find('\\', size + (opens_pair ? pair_size : 2));
      }
      size = std::min(size, text.size());
    }
    std::string_view decoded;
    try {
      decoded = std::string_view(parse_json(parser_, format_text("\"{}\"", text.substr(0, size))));
    } catch (const RowError& error) {
      fail(error.what());
    }
    row_.content.erase(string_start_ + 1, size);
    return {Row::Kind::text, std::string(decoded), {}, !in_string_, row_.line, row_.number};
  }

  TextStream stream_;
  simdjson::dom::parser parser_;
  std::string streamed_key_;
  bool in_array_ = false;
  bool one_line_each_ = false;

  Row row_{.number = 0};
  int64_t depth_ = 0;
  size_t string_start_ = 0;  ///< the offset in the row of the latest opening quote
  bool in_string_ = false;
  bool in_value_ = false;
  bool escape_open_ = false;  ///< the text copied so far ends in the backslash of an escape
  bool after_streamed_key_ = false;
  bool is_streamed_ = false;  ///< the latest string is the value of the streamed field
};

}  // namespace

std::unique_ptr<RowReader> open_json(const fs::path& path, const WantedFields& wanted, const DataConfig& config) {
  return std::make_unique<JsonReader>(path, wanted, config);
}

}  // namespace trainer
