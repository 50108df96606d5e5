#include "readers/json_syntax.h"

#include <charconv>

#include "readers/characters.h"

namespace trainer {
namespace {

/// The code of the \u escape that `text` starts with, or -1.
int escaped_code(std::string_view text) {
  unsigned code = 0;
  if (text.size() < 6 || !text.starts_with("\\u")) return -1;
  return std::from_chars(&text[2], &text[2] + 4, code, 16).ptr == &text[2] + 4 ? static_cast<int>(code) : -1;
}

bool closes_after_space(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t\n"), text.size()));
  return text.starts_with(']') || text.starts_with('}');
}

/// Goes over a text that the parser has refused, mends Python's extensions, and stops at a fault that it can name.
class Mender {
 public:
  Mender(simdjson::dom::parser& parser, std::string_view json) : parser_(&parser), rest_(json) {
    while (!rest_.empty() && fault.empty()) {
      if (rest_[0] == '"') {
        copy_string();
      } else if (rest_[0] == ',' && closes_after_space(rest_.substr(1))) {
        fault = "a comma has nothing after it; remove it";
      } else if (separators.find(rest_[0]) != std::string_view::npos) {
        copy(1);
      } else {
        copy_word();
      }
    }
  }

  std::string mended;
  std::string fault;

 private:
  static constexpr std::string_view separators = "{}[]:, \t\n\"";

  void copy(size_t size) {
    mended += rest_.substr(0, size);
    rest_.remove_prefix(std::min(size, rest_.size()));
  }

  void copy_string() {
    for (copy(1); !rest_.empty() && rest_[0] != '"' && fault.empty();) {
      if (static_cast<unsigned char>(rest_[0]) < ' ') {
        fault = format_text("a string holds the control character {} unescaped", excerpt(rest_.substr(0, 1)));
      }
      copy(rest_[0] == '\\' ? escape_size() : 1);
    }
    copy(1);
  }

  size_t escape_size() {
    if (rest_.substr(1, 1).find_first_of("\"\\/bfnrt") == 0) return 2;
    const int code = escaped_code(rest_);
    if (code < 0) {
      fault = format_text("the backslash at {} starts no escape; write it twice", excerpt(rest_.substr(1, 12)));
    } else if (code >> 10 == 0xD800 >> 10 && escaped_code(rest_.substr(6)) >> 10 == 0xDC00 >> 10) {
      return 12;
    } else if (code >> 11 == 0xD800 >> 11) {
      fault = format_text(
          "{} is a lone surrogate, half of a character such as an emoji, as is left when text is cut; remove it",
          rest_.substr(0, 6));
    }
    return 6;
  }

  void copy_word() {
    const std::string_view word = rest_.substr(0, rest_.find_first_of(separators));
    double number = 0;
    const bool is_numeral = std::from_chars(word.begin(), word.end(), number).ptr == word.end();
    if (parser_->parse(word.data(), word.size()).error() == simdjson::SUCCESS) return copy(word.size());
    if (word == "NaN") {
      mended += "null";
    } else if (word.ends_with("Infinity") || (is_numeral && word.size() > 18)) {
      append_json_string(mended, word);
    } else {
      fault = format_text("{} is no JSON value; JSON has double quotes, and true, false and null", excerpt(word));
    }
    rest_.remove_prefix(word.size());
  }

  simdjson::dom::parser* parser_;
  std::string_view rest_;
};

}  // namespace

JsonValue parse_json(simdjson::dom::parser& parser, std::string_view json, std::string_view subject) {
  JsonValue value;
  if (parser.parse(json.data(), json.size()).get(value) == simdjson::SUCCESS) return value;
  Mender mender(parser, json);
  if (mender.fault.empty()) {
    const simdjson::error_code error = parser.parse(mender.mended).get(value);
    if (error == simdjson::SUCCESS) return value;
    mender.fault = error == simdjson::DEPTH_ERROR ? format_text("it is nested over {} deep", parser.max_depth())
                   : error == simdjson::UTF8_ERROR
                       ? "it is not UTF-8"
                       : "a comma, a colon, a quote or a bracket is missing or out of place";
  }
  throw RowError("{} not valid JSON: {}", subject, mender.fault);
}

}  // namespace trainer
