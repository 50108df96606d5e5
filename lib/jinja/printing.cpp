#include "jinja/printing.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include "base/utf8.h"
#include "jinja/characters.h"
#include "jinja/operators.h"

namespace trainer::jinja {
namespace {

std::string real_text(double number) {
  if (std::isnan(number)) return "nan";
  const double size = std::abs(number);
  const bool plain = size == 0 || (size >= 1e-4 && size < 1e16);
  char digits[40];
  const auto format = plain ? std::chars_format::fixed : std::chars_format::scientific;
  std::string text(digits, std::to_chars(digits, std::end(digits), number, format).ptr);
  return plain && text.find('.') == std::string::npos ? text + ".0" : text;
}

void write_scalar(Text& out, const Value& value, bool json) {
  const size_t begin = out.size();
  if (value.is(Kind::none)) {
    out.append(json ? "null" : "None");
  } else if (value.is(Kind::boolean)) {
    out.append(value.integer ? (json ? "true" : "True") : (json ? "false" : "False"));
  } else if (value.is(Kind::integer)) {
    out.append(std::to_string(value.integer));
  } else if (json && !std::isfinite(value.real)) {
    out.append(std::isnan(value.real) ? "NaN" : value.real > 0 ? "Infinity" : "-Infinity");
  } else {
    out.append(real_text(value.real));
  }
  out.attribute(begin, value.source);
}

/// Writes the characters that are `plain` as they are, and the others as `escape` gives them.
template <class Plain, class Escape>
void write_escaped(Text& out, const Value& string, Plain plain, Escape escape) {
  out.heap().scan(string.size);
  out.rewrite(string, [&](std::string_view piece) {
    size_t done = 0;
    for (size_t at = 0; at < piece.size();) {
      const char32_t code = char_at(piece, at);
      const size_t next = at + char_size(piece[at]);
      if (!plain(code)) {
        out.heap().step();
        out.append(piece.substr(done, at - done));
        out.append(escape(uint32_t{code}));
        done = next;
      }
      at = next;
    }
    out.append(piece.substr(done));
  });
}

void write_quoted(Text& out, const Value& string) {
  const auto has = [&](char quote) { return string.view().find(quote) != std::string_view::npos; };
  const std::string quote = has('\'') && !has('"') ? "\"" : "'";
  out.append(quote);
  const auto plain = [&](char32_t code) { return is_printable(code) && code != '\\' && code != char32_t(quote[0]); };
  write_escaped(out, string, plain, [](uint32_t code) -> std::string {
    if (code == '\n' || code == '\r' || code == '\t') return code == '\n' ? "\\n" : code == '\r' ? "\\r" : "\\t";
    if (is_printable(code)) return {'\\', static_cast<char>(code)};
    if (code < 0x100) return format_text("\\x{:02x}", code);
    return code < 0x10000 ? format_text("\\u{:04x}", code) : format_text("\\U{:08x}", code);
  });
  out.append(quote);
}

/// `repr(value)`
void represent(Text& out, const Value& value) {
  const Heap::Level level(out.heap());
  if (value.is(Kind::none) || value.is_number()) return write_scalar(out, value, false);
  if (value.is(Kind::undefined)) return out.append("Undefined");
  if (value.is(Kind::string) && !value.markup) return write_quoted(out, value);
  const bool dict = value.is(Kind::dict), tuple = value.is(Kind::tuple);
  if (!dict && !tuple && !value.is(Kind::list)) {
    throw Fault("writing {} is not supported", value.markup ? "a list with a safe string" : describe(value));
  }
  out.append(dict ? "{" : tuple ? "(" : "[");
  for (size_t i = 0; i < value.size; ++i) {
    if (i > 0) out.append(dict && i % 2 == 1 ? ": " : ", ");
    represent(out, value.items[i]);
  }
  out.append(dict ? "}" : !tuple ? "]" : value.size == 1 ? ",)" : ")");
}

void write_json_string(Text& out, const Value& string, bool ascii) {
  out.append("\"");
  const auto plain = [=](char32_t code) {
    return code >= ' ' && code != '"' && code != '\\' && (code < 0x7F || !ascii);
  };
  write_escaped(out, string, plain, [](uint32_t code) -> std::string {
    constexpr std::u32string_view special = U"\"\\\n\r\t\b\f";
    if (const size_t i = special.find(code); i != std::string::npos) return {'\\', "\"\\nrtbf"[i]};
    if (code < 0x10000) return format_text("\\u{:04x}", code);
    return format_text("\\u{:04x}\\u{:04x}", 0xD7C0 + (code >> 10), 0xDC00 + (code & 0x3FF));
  });
  out.append("\"");
}

void write_json(Text& out, const Value& value, const JsonStyle& style, int depth) {
  Heap& heap = out.heap();
  const Heap::Level level(heap);
  if (value.is(Kind::none) || value.is_number()) return write_scalar(out, value, true);
  if (value.is(Kind::string)) return write_json_string(out, value, style.ascii);
  const bool dict = value.is(Kind::dict);
  if (!dict && !value.is(Kind::list) && !value.is(Kind::tuple)) throw Fault("JSON cannot hold {}", describe(value));

  std::pmr::vector<const Value*> entries(&heap);
  entries.reserve(value.size);
  for (size_t i = 0; i < value.size; i += dict ? 2 : 1) entries.push_back(value.items + i);
  if (dict && style.sorted) {
    std::ranges::stable_sort(entries, [&](auto* a, auto* b) { return compare(heap, Comparison::less, *a, *b); });
  }
  const auto new_line = [&](int indents) {
    if (!style.indent) return;
    heap.step(indents);
    out.append("\n");
    for (int i = 0; i < indents; ++i) out.append(*style.indent);
  };
  out.append(dict ? "{" : "[");
  for (const Value* entry : entries) {
    if (entry != entries.front()) out.append(style.comma);
    new_line(depth + 1);
    if (dict) {
      const bool bare = entry->is(Kind::none) || entry->is_number();
      if (!bare && !entry->is(Kind::string)) throw Fault("a key in JSON cannot be {}", describe(*entry));
      out.append(bare ? "\"" : "");
      write_json(out, *entry, style, depth);
      out.append(bare ? "\"" : "");
      out.append(style.colon);
    }
    write_json(out, entry[dict ? 1 : 0], style, depth + 1);
  }
  if (!entries.empty()) new_line(depth);
  out.append(dict ? "}" : "]");
}

}  // namespace

void print(Text& out, const Value& value) {
  if (value.is(Kind::string)) {
    out.append(value);
  } else if (!value.is(Kind::undefined)) {
    represent(out, value);
  }
}

Value to_string(Heap& heap, const Value& value) {
  if (value.is(Kind::string)) return value;
  Text out(heap);
  print(out, value);
  return out.value();
}

Value join(Heap& heap, std::span<const Value> items, const Value& separator) {
  heap.step(items.size());
  Text out(heap);
  for (const Value& one : items) {
    if (&one != items.data()) print(out, separator);
    print(out, one);
  }
  return out.value();
}

Value to_json(Heap& heap, const Value& value, const JsonStyle& style) {
  Text out(heap);
  write_json(out, value, style, 0);
  return out.value();
}

Value escaped(Heap& heap, const Value& value) {
  if (value.markup) return value;
  static constexpr std::u32string_view special = U"&<>'\"";
  static constexpr std::string_view entities[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
  Text out(heap);
  write_escaped(
      out, to_string(heap, value), [](char32_t code) { return special.find(code) == std::string::npos; },
      [](uint32_t code) { return entities[special.find(code)]; });
  Value result = out.value();
  result.markup = true;
  return result;
}

Value percent_format(Heap& heap, const Value& pattern, std::span<const Value> values) {
  const std::string_view text = pattern.view();
  Text out(heap);
  size_t done = 0, used = 0;
  for (size_t at = text.find('%'); at != std::string_view::npos; at = text.find('%', done)) {
    heap.step();
    out.append(pattern.substring(done, at));
    done = at + 2;
    const std::string_view field = text.substr(at, 2);
    if (field == "%%") {
      out.append("%");
      continue;
    }
    if (used == values.size()) throw Fault("the format has more fields than values");
    if (pattern.markup || (field != "%s" && (field != "%d" || !values[used].is(Kind::integer)))) {
      throw Fault("this format is not supported: a field is %s, or %d with an integer");
    }
    print(out, values[used++]);
  }
  if (used < values.size()) throw Fault("the format has fewer fields than values");
  out.append(pattern.substring(done, text.size()));
  return out.value();
}

Value brace_format(Heap& heap, const Value& pattern, std::span<const Value> values, std::span<const Value> named) {
  heap.step(pattern.size);
  const std::string_view text = pattern.view();
  Text out(heap);
  size_t done = 0, used = 0;
  for (size_t at = text.find_first_of("{}"); at != std::string_view::npos; at = text.find_first_of("{}", done)) {
    const bool doubled = at + 1 < text.size() && text[at + 1] == text[at];
    out.append(pattern.substring(done, at + size_t{doubled}));
    done = at + 2;
    if (doubled) continue;
    const size_t close = text.find('}', at);
    if (close == at || close == std::string_view::npos) throw Fault("the format has a single '{}'", text[at]);
    const std::string_view field = text.substr(at + 1, close - at - 1);
    const Value* value = find_key(heap, named, string(field));
    if (field.empty() || (field.size() == 1 && field[0] >= '0' && field[0] <= '9')) {
      const size_t index = field.empty() ? used++ : field[0] - '0';
      if (index < values.size()) value = &values[index];
    }
    if (!value || pattern.markup)
      throw Fault("the field {{{:.60}}} of a format has no value, or is not supported", field);
    print(out, *value);
    done = close + 1;
  }
  out.append(pattern.substring(done, text.size()));
  return out.value();
}

}  // namespace trainer::jinja
