#include "config/yaml.h"

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include <algorithm>
#include <array>
#include <map>
#include <sstream>

#include "base/error.h"
#include "base/sizes.h"
#include "config/spelling.h"

namespace trainer {
namespace {

constexpr int64_t most_bytes = 4 << 20;
constexpr int64_t most_values = 100'000;
constexpr size_t deepest = 32;

/// Builds the tree from the parser's events. Every copy that an anchor or alias makes counts against the limits.
class TreeBuilder : public YAML::EventHandler {
 public:
  TreeBuilder(std::string source, std::string_view text) : source_(std::move(source)), text_(text) {}

  Yaml take() { return std::exchange(root_, {}); }

  void OnDocumentStart(const YAML::Mark&) override {}
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    add({.spelt = spells_null(mark.pos), .line = mark.line + 1}, anchor);
  }
  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& text) override {
    add({.kind = Yaml::Kind::scalar, .text = text, .quoted = tag != "?", .line = mark.line + 1}, anchor);
  }
  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    if (!anchors_.contains(anchor)) refuse(mark.line + 1, "an alias refers to the value that holds it");
    add(charged_copy(anchors_[anchor], mark.line + 1), YAML::NullAnchor);
  }
  void OnSequenceStart(const YAML::Mark& mark, const std::string&, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value) override {
    open(Yaml::Kind::list, mark, anchor);
  }
  void OnMapStart(const YAML::Mark& mark, const std::string&, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value) override {
    open(Yaml::Kind::map, mark, anchor);
  }
  void OnSequenceEnd() override { close(); }
  void OnMapEnd() override { close(); }

 private:
  struct Open {
    Yaml value;
    YAML::anchor_t anchor;
    bool has_key = false;  ///< the map's last item is a key that waits for its value
  };

  [[noreturn]] void refuse(int line, std::string_view reason) const {
    throw InputError("{}:{}: {}", source_, line, reason);
  }

  /// The parser puts a missing value where the next token starts.
  bool spells_null(size_t position) const {
    std::string_view rest = text_.substr(std::min(position, text_.size()));
    if (rest.starts_with('&')) rest.remove_prefix(std::min(rest.find_first_not_of(' ', rest.find(' ')), rest.size()));
    const std::string word = lower_case(rest.substr(0, rest.find_first_of(" \t\r\n,]}")));
    return word == "null" || word == "~";
  }

  void charge(const Yaml& value, int line, size_t depth) {
    bytes_ += std::ssize(value.text) + std::ssize(value.key);
    if (++values_ > most_values || bytes_ > most_bytes || depth > deepest) {
      refuse(line, format_text("the YAML, with its aliases expanded, is past the limit of {} values, {} or {} levels",
                               format_count(most_values), format_bytes(most_bytes), deepest));
    }
  }

  void charge_tree(const Yaml& value, int line, size_t depth) {
    charge(value, line, depth);
    for (const Yaml& item : value.items) charge_tree(item, line, depth + 1);
  }

  Yaml charged_copy(const Yaml& value, int line) {
    charge_tree(value, line, open_.size());
    return value;
  }

  void open(Yaml::Kind kind, const YAML::Mark& mark, YAML::anchor_t anchor) {
    open_.push_back({{.kind = kind, .line = mark.line + 1}, anchor});
    charge(open_.back().value, mark.line + 1, open_.size());
  }

  void close() {
    Open last = std::move(open_.back());
    open_.pop_back();
    add(std::move(last.value), last.anchor);
  }

  void add(Yaml value, YAML::anchor_t anchor) {
    charge(value, value.line, open_.size());
    if (anchor != YAML::NullAnchor) anchors_[anchor] = charged_copy(value, value.line);
    if (open_.empty()) {
      root_ = std::move(value);
      return;
    }
    Open& parent = open_.back();
    std::vector<Yaml>& items = parent.value.items;
    if (parent.value.kind == Yaml::Kind::list) {
      items.push_back(std::move(value));
    } else if (std::exchange(parent.has_key, !parent.has_key)) {
      value.key = std::move(items.back().text);
      value.line = items.back().line;
      items.back() = std::move(value);
    } else {
      if (value.kind != Yaml::Kind::scalar) refuse(value.line, "a key must be a word; put text with braces in quotes");
      items.push_back(std::move(value));
    }
  }

  std::string source_;
  std::string_view text_;
  Yaml root_;
  std::vector<Open> open_;
  std::map<YAML::anchor_t, Yaml> anchors_;
  int64_t values_ = 0;
  int64_t bytes_ = 0;
};

std::string_view remedy_for(const std::string& complaint, const std::string& text) {
  if (text.find("\n\t") != std::string::npos) return "indent with spaces, not tabs";
  if (text.find("\u00A0") != std::string::npos) return "replace the no-break spaces (U+00A0) with plain ones";
  if (text.find('\r') != std::string::npos && text.find('\n') == std::string::npos) return "end lines with LF or CRLF";
  if (complaint.find("anchor") != std::string::npos || complaint.find("alias") != std::string::npos) {
    return "put text that starts with * or & in quotes";
  }
  if (complaint.find("escape") != std::string::npos) return "put text with backslashes in single quotes";
  return "check the indentation, close every quote and bracket, and quote text that holds \": \" or starts with a "
         "brace";
}

/// The code point and length of the character at the start of `text`, if it is beyond ASCII and some YAML reader would
/// refuse it or take it for a line break.
std::optional<std::pair<int, size_t>> unprintable_at(std::string_view text) {
  const auto byte = [&](size_t i) { return i < text.size() ? static_cast<unsigned char>(text[i]) : 0; };
  if (byte(0) == 0xC2 && byte(1) >= 0x80 && byte(1) < 0xA0) return std::pair(byte(1), 2);
  if ((byte(0) & 0xF0) != 0xE0 || (byte(1) & 0xC0) != 0x80 || (byte(2) & 0xC0) != 0x80) return std::nullopt;
  const int code = (byte(0) & 0x0F) << 12 | (byte(1) & 0x3F) << 6 | (byte(2) & 0x3F);
  if (code == 0x2028 || code == 0x2029 || code == 0xFEFF || code >= 0xFFFE) return std::pair(code, 3);
  return std::nullopt;
}

}  // namespace

Yaml parse_yaml(std::string text, const std::string& source) {
  // The scanner reads a whole bracketed value before the first event, out of reach of the builder's limits.
  if (std::ranges::count_if(text, [](char c) { return c == '[' || c == '{' || c == ','; }) > most_values) {
    throw InputError("{} is past the limit of {} values", source, format_count(most_values));
  }
  // The scanner overlooks an unclosed quote if the text ends with a line break. A comment there changes nothing else.
  if (text.ends_with('\n')) text += '#';
  std::istringstream stream(text);
  TreeBuilder builder(source, text);
  try {
    YAML::Parser parser(stream);
    parser.HandleNextDocument(builder);
    Yaml document = builder.take();
    parser.HandleNextDocument(builder);
    if (const Yaml next = builder.take(); next.kind != Yaml::Kind::null || parser) {
      throw InputError("{}:{}: a second YAML document starts here; remove the --- or mend the indentation", source,
                       next.line);
    }
    return document;
  } catch (const YAML::Exception& error) {
    throw InputError("{}:{}: not valid YAML ({}); {}", source, error.mark.line + 1, error.msg,
                     remedy_for(error.msg, text));
  }
}

Yaml read_yaml(const fs::path& file) { return parse_yaml(read_text(file, most_bytes), file.string()); }

std::string yaml_scalar(std::string_view text) {
  constexpr std::array<std::string_view, 9> keywords{"null", "true", "false", "yes", "no", "on", "off", "y", "n"};
  const auto ordinary = [](unsigned char c) { return std::isalnum(c) || c == '_' || c == '.' || c == '/' || c == '-'; };
  if (!text.empty() && (std::isalpha(static_cast<unsigned char>(text[0])) || text[0] == '/') &&
      std::ranges::all_of(text, ordinary) && std::ranges::count(keywords, lower_case(text)) == 0 &&
      !parse_number(text)) {
    return std::string(text);
  }
  std::string quoted = "\"";
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (const auto unprintable = unprintable_at(text.substr(i))) {
      quoted += format_text("\\u{:04x}", unprintable->first);
      i += unprintable->second - 1;
    } else if (c == '\n') {
      quoted += "\\n";
    } else if (std::iscntrl(static_cast<unsigned char>(c))) {
      quoted += format_text("\\x{:02x}", static_cast<int>(c));
    } else {
      if (c == '"' || c == '\\') quoted += '\\';
      quoted += c;
    }
  }
  return quoted + '"';
}

std::string yaml_line(const Yaml& value) {
  const auto bare_or_quoted = [](const std::string& text, bool quoted) {
    const bool printable = std::ranges::all_of(text, [](unsigned char c) { return c >= ' ' && c <= '~'; });
    return printable && !quoted && !text.empty() ? text : yaml_scalar(text);
  };
  if (value.kind == Yaml::Kind::null) return value.spelt ? "null" : "";
  if (value.kind == Yaml::Kind::scalar) return bare_or_quoted(value.text, value.quoted);
  const bool is_map = value.kind == Yaml::Kind::map;
  std::string items;
  for (const Yaml& item : value.items) {
    items += (items.empty() ? "" : ", ") + (is_map ? bare_or_quoted(item.key, false) + ": " : "") + yaml_line(item);
  }
  return is_map ? "{" + items + "}" : "[" + items + "]";
}

}  // namespace trainer
