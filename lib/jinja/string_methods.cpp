#include <algorithm>
#include "base/utf8.h"
#include "jinja/builtins.h"
#include "jinja/characters.h"
#include "jinja/operators.h"
#include "jinja/printing.h"

namespace trainer::jinja {
namespace {

constexpr size_t npos = std::string_view::npos;

size_t limit_of(const Value& count) { return count.given() && as_integer(count) >= 0 ? count.integer : npos; }

std::string_view separator_of(const Value& value) {
  if (as_text(value).empty()) throw Fault("the separator is empty");
  return value.view();
}

Items split_at(Heap& heap, const Value& string, std::string_view separator, size_t most) {
  heap.scan(string.size);
  Items parts(heap, 2);
  size_t done = 0;
  for (size_t at = 0; parts.size() < most && (at = find_text(string.view(), separator, done)) != npos;) {
    parts.push_back(string.substring(done, at));
    done = at + separator.size();
  }
  parts.push_back(string.substring(done, string.size));
  return parts;
}

Value split(const Call& call) {
  const auto [separator, count] = call.take("sep", "maxsplit");
  if (separator.given()) return split_at(call.heap, call.self, separator_of(separator), limit_of(count)).value();
  const std::string_view text = call.self.view();
  call.heap.scan(text.size());
  Items words(call.heap);
  for (size_t at = skip_spaces(text), end = 0; at < text.size(); at = skip_spaces(text, end)) {
    end = words.size() == limit_of(count) ? text.size() : at;
    while (end < text.size() && !is_space(char_at(text, end))) end += char_size(text[end]);
    words.push_back(call.self.substring(at, end));
  }
  return words.value();
}

/// Searching backwards may compare all of `part` at every byte.
void charge_backwards(const Call& call, std::string_view part) {
  call.heap.scan(call.self.size * (1 + part.size() / 8));
}

Value split_from_right(const Call& call) {
  const auto [separator, count] = call.take("sep", "maxsplit");
  const std::string_view gap = separator.given() ? separator_of(separator) : "";
  charge_backwards(call, gap);
  std::string_view rest = call.self.view();
  Items parts(call.heap);
  while (true) {
    if (gap.empty()) rest = rest.substr(0, end_without_spaces(rest));
    if (parts.size() == limit_of(count)) break;
    size_t at = gap.empty() ? rest.size() : rest.rfind(gap);
    while (gap.empty() && at > 0 && !is_space(char_before(rest, at))) at = char_start(rest, at - 1);
    if (at == (gap.empty() ? 0 : npos)) break;
    parts.push_back(call.self.substring(at + gap.size(), rest.size()));
    rest = rest.substr(0, at);
  }
  if (!gap.empty() || !rest.empty()) parts.push_back(call.self.substring(0, rest.size()));
  std::ranges::reverse(parts);
  return parts.value();
}

template <bool at_start>
Value has_affix(const Call& call) {
  const Value affix = call.take("affix")[0];
  return boolean(
      std::ranges::any_of(affix.is(Kind::tuple) ? affix.span() : std::span(&affix, 1), [&](const Value& one) {
        call.heap.scan(as_text(one).size());
        return at_start ? call.self.view().starts_with(one.view()) : call.self.view().ends_with(one.view());
      }));
}

template <bool at_start>
Value without_affix(const Call& call) {
  const size_t size = as_text(call.take("affix")[0]).size();
  if (!truth(has_affix<at_start>(call))) return call.self;
  return at_start ? call.self.substring(size, call.self.size) : call.self.substring(0, call.self.size - size);
}

/// The index of the character at a byte, or -1 for npos.
Value character_index(const Value& string, size_t offset) {
  return integer(offset == npos ? -1 : static_cast<int64_t>(count_characters(string.view().substr(0, offset))));
}

Value find(const Call& call) {
  const auto [part, start] = call.take("sub", "start");
  if (start.given() && as_integer(start) > static_cast<int64_t>(length(call.heap, call.self))) return integer(-1);
  const size_t from = call.self.size - slice(call.heap, call.self, start, {}, {}).size;
  return character_index(call.self, find_text(call.self.view(), as_text(part), from));
}

template <Case wanted>
Value recased(const Call& call) {
  return with_case(call.heap, call.alone(), wanted);
}

template <bool left, bool right>
Value stripped(const Call& call) {
  return strip(call.heap, call.self, call.take("chars")[0], left, right);
}

constexpr Builtin methods[] = {
    {"startswith", has_affix<true>},
    {"endswith", has_affix<false>},
    {"split", split},
    {"strip", stripped<true, true>},
    {"lstrip", stripped<true, false>},
    {"rstrip", stripped<false, true>},
    {"rsplit", split_from_right},
    {"removeprefix", without_affix<true>},
    {"removesuffix", without_affix<false>},
    {"lower", recased<Case::lower>},
    {"upper", recased<Case::upper>},
    {"capitalize", recased<Case::capitalized>},
    {"title", recased<Case::title>},
    {"find", find},
    {"index",
     [](const Call& call) {
       const Value index = find(call);
       if (index.integer < 0) throw Fault("index: the string does not hold the text");
       return index;
     }},
    {"rfind",
     [](const Call& call) {
       const std::string_view part = as_text(call.take("sub")[0]);
       charge_backwards(call, part);
       return character_index(call.self, call.self.view().rfind(part));
     }},
    {"count",
     [](const Call& call) {
       const std::string_view part = as_text(call.take("sub")[0]);
       if (part.empty()) return integer(static_cast<int64_t>(length(call.heap, call.self)) + 1);
       return integer(std::ssize(split_at(call.heap, call.self, part, npos)) - 1);
     }},
    {"partition",
     [](const Call& call) {
       const Value separator = call.take("sep")[0];
       Items parts = split_at(call.heap, call.self, separator_of(separator), 1);
       if (parts.size() == 2) parts.insert(parts.begin() + 1, separator);
       parts.resize(3, string(""));
       return parts.value(Kind::tuple);
     }},
    {"replace",
     [](const Call& call) {
       const auto [from, to, count] = call.take("old", "new", "count");
       if (call.self.markup) throw Fault("the method replace of a safe string is not supported");
       return replace(call.heap, call.self, from, to, count);
     }},
    {"splitlines",
     [](const Call& call) { return split_lines(call.heap, call.self, truth(call.take("keepends")[0])).value(); }},
    {"join",
     [](const Call& call) {
       const auto items = iterate(call.heap, call.take("iterable")[0]);
       if (call.self.markup) throw Fault("the method join of a safe string is not supported");
       std::ranges::for_each(items, as_text);
       return join(call.heap, items, call.self);
     }},
    {"format", [](const Call& call) { return brace_format(call.heap, call.self, call.positional, call.named); }},
    {"isspace",
     [](const Call& call) { return boolean(call.alone().size > 0 && strip(call.heap, call.self, {}).size == 0); }},
    {"isdigit",
     [](const Call& call) {
       return boolean(call.alone().size > 0 && strip(call.heap, call.self, string("0123456789")).size == 0);
     }},
};

}  // namespace

Function find_string_method(std::string_view name) { return find_builtin(methods, name); }

Value strip(Heap& heap, const Value& string, const Value& characters, bool left, bool right) {
  const std::string_view text = string.view(), set = characters.given() ? as_text(characters) : "";
  const auto goes = [&](size_t at) {
    heap.scan(set.size());
    return characters.given() ? set.find(text.substr(at, char_size(text[at]))) != npos : is_space(char_at(text, at));
  };
  size_t begin = 0, end = text.size();
  while (left && begin < end && goes(begin)) begin += char_size(text[begin]);
  while (right && begin < end && goes(char_start(text, end - 1))) end = char_start(text, end - 1);
  return string.substring(begin, end);
}

Value replace(Heap& heap, const Value& string, const Value& from, const Value& to, const Value& count) {
  as_text(to);
  if (!as_text(from).empty()) return join(heap, split_at(heap, string, from.view(), limit_of(count)), to);
  heap.step(string.size);
  Text out(heap);
  size_t at = 0;
  for (size_t done = 0; done < limit_of(count); ++done) {
    out.append(to);
    if (at == string.size) break;
    out.append(string.substring(at, at + char_size(string.chars[at])));
    at += char_size(string.chars[at]);
  }
  out.append(string.substring(at, string.size));
  return out.value();
}

Items split_lines(Heap& heap, const Value& string, bool keep_ends) {
  const std::string_view text = string.view();
  heap.scan(4 * text.size());
  Items lines(heap);
  for (size_t begin = 0, next = 0; begin < text.size(); begin = next) {
    size_t end = begin;
    while (end < text.size() && !is_line_break(char_at(text, end))) end += char_size(text[end]);
    next = end == text.size() ? end : end + (text.substr(end).starts_with("\r\n") ? 2 : char_size(text[end]));
    lines.push_back(string.substring(begin, keep_ends ? next : end));
  }
  return lines;
}

}  // namespace trainer::jinja
