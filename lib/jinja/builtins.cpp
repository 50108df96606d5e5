#include "jinja/builtins.h"

#include <algorithm>
#include <ctime>
#include "jinja/operators.h"
#include "jinja/printing.h"

namespace trainer::jinja {
namespace {

/// Whether `name` is among the words, which have a space on each side.
bool listed(std::string_view words, std::string_view name) {
  if (name.empty() || name.find(' ') != std::string_view::npos) return false;
  for (size_t at = words.find(name); at != std::string_view::npos; at = words.find(name, at + 1)) {
    if (words[at - 1] == ' ' && words[at + name.size()] == ' ') return true;
  }
  return false;
}

constexpr std::string_view dict_changers = " clear pop popitem setdefault update ";
constexpr std::string_view list_changers = " append clear extend insert pop remove reverse sort ";
constexpr std::string_view other_string_methods =
    " casefold center encode expandtabs format_map isalnum isalpha isascii isdecimal isidentifier islower isnumeric"
    " isprintable istitle isupper ljust maketrans rindex rjust rpartition swapcase translate zfill ";

Value function(Heap& heap, Function body, std::string_view name, const Value& self) {
  return {.kind = Kind::function, .bound = heap.make<Bound>(body, name, self)};
}

Value every_other(const Call& call, size_t first) {
  Items items(call.heap, call.alone().size / 2);
  for (size_t i = first; i < call.self.size; i += 2) items.push_back(call.self.items[i]);
  return items.value(Kind::view);
}

constexpr Builtin dict_methods[] = {
    {"get",
     [](const Call& call) {
       const auto [key, otherwise] = call.take("key", "default");
       const Value* found = find_key(call.heap, call.self.span(), key);
       return found ? *found : otherwise.given() ? otherwise : none();
     }},
    {"items", [](const Call& call) { return pairs_of(call.heap, call.alone()).value(Kind::view); }},
    {"keys", [](const Call& call) { return every_other(call, 0); }},
    {"values", [](const Call& call) { return every_other(call, 1); }},
    {"copy", [](const Call& call) { return call.alone(); }},
};

auto is_argument(const Call& call) {
  return [&call, wanted = call.take("value")[0]](const Value& one) { return equal(call.heap, one, wanted); };
}

constexpr Builtin list_methods[] = {
    {"count", [](const Call& call) { return integer(std::ranges::count_if(call.self.span(), is_argument(call))); }},
    {"index",
     [](const Call& call) {
       const int64_t index =
           std::find_if(call.self.items, call.self.items + call.self.size, is_argument(call)) - call.self.items;
       if (index == call.self.size) throw Fault("index: the value is not in the list");
       return integer(index);
     }},
    {"copy", [](const Call& call) { return call.alone(); }},
};

Value cycle(const Call& call) {
  if (call.positional.empty()) throw Fault("loop.cycle needs values");
  return call.positional[call.self.loop->index % call.positional.size()];
}

Value loop_attribute(Heap& heap, const Value& value, std::string_view name) {
  Loop& loop = *value.loop;
  const auto index = static_cast<int64_t>(loop.index);
  if (name == "index0") return integer(index);
  if (name == "first") return boolean(index == 0);
  if (name == "last") return boolean(!loop.at(index + 1));
  if (name == "index") return integer(index + 1);
  if (name == "length") return integer(static_cast<int64_t>(loop.size()));
  if (name == "revindex") return integer(static_cast<int64_t>(loop.size()) - index);
  if (name == "revindex0") return integer(static_cast<int64_t>(loop.size()) - index - 1);
  if (name == "depth" || name == "depth0") return integer(name == "depth" ? 1 : 0);
  if (name == "previtem" || name == "nextitem") {
    const Value* neighbour = name == "nextitem" ? loop.at(index + 1) : index > 0 ? loop.at(index - 1) : nullptr;
    return neighbour ? *neighbour : undefined(name);
  }
  if (name == "cycle" || name == "changed") return function(heap, name == "cycle" ? cycle : nullptr, name, value);
  return {};
}

Items members_of(const Call& call) {
  Items members(call.heap);
  if (call.positional.size() > 1) throw Fault("too many arguments");
  for (const Value& first : call.positional) {
    if (first.is(Kind::undefined)) throw Fault("cannot make a dict of {}", describe(first));
    const Value pairs = first.is(Kind::dict) ? pairs_of(call.heap, first).value() : first;
    for (const Value& entry : iterate(call.heap, pairs)) {
      const auto both = iterate(call.heap, entry);
      if (both.size() != 2) throw Fault("a dict is made of pairs, not of {} values", both.size());
      set_key(call.heap, members, both[0], both[1]);
    }
  }
  for (size_t i = 0; i < call.named.size(); i += 2) set_key(call.heap, members, call.named[i], call.named[i + 1]);
  return members;
}

Value range(const Call& call) {
  constexpr size_t most = 100'000;  // as in Jinja's sandbox
  const auto [first, second, third] = call.take("start", "stop", "step");
  const int64_t stop = as_integer(second.given() ? second : first), step = third.given() ? as_integer(third) : 1;
  if (step == 0) throw Fault("the step of a range cannot be 0");
  Items items(call.heap);
  for (int64_t i = second.given() ? as_integer(first) : 0; step > 0 ? i < stop : i > stop;) {
    if (items.size() == most) throw Fault("a range has more than {} numbers", most);
    items.push_back(integer(i));
    if (__builtin_add_overflow(i, step, &i)) break;
  }
  return items.value(Kind::range);
}

Value strftime_now(const Call& call) {
  const std::string_view format = as_text(call.take("format")[0]);
  call.heap.step(format.size());
  const std::time_t now = call.self.integer;
  std::tm time{};
  if (!::gmtime_r(&now, &time)) throw Fault("the time {} is out of range", now);
  Text out(call.heap);
  size_t done = 0;
  for (size_t at = format.find('%'); at != std::string_view::npos; at = format.find('%', done)) {
    out.append(format.substr(done, at - done));
    const std::string field(format.substr(at, format.substr(at).starts_with("%-") ? 3 : 2));
    done = at + field.size();
    // Python's datetime.now() has no time zone.
    if (field == "%z" || field == "%Z") continue;
    if (std::string_view("aAbBcCdDeFgGhHIjklmMnpPrRStTuUVwWxXyY%").find(field.back()) == std::string_view::npos) {
      throw Fault("strftime_now: the field at byte {} of the format is not supported", at);
    }
    char text[64];
    out.append({text, std::strftime(text, sizeof text, field.c_str(), &time)});
  }
  out.append(format.substr(done));
  return out.value();
}

constexpr Builtin functions[] = {
    {"range", range},
    {"strftime_now", strftime_now},
    {"dict", [](const Call& call) { return members_of(call).value(Kind::dict); }},
    {"namespace",
     [](const Call& call) { return Value{.kind = Kind::space, .members = call.heap.make<Items>(members_of(call))}; }},
    {"raise_exception",
     [](const Call& call) -> Value {
       throw Refusal("{:.1000}", to_string(call.heap, call.take("message")[0]).view());
     }},
};

}  // namespace

void Call::bind(std::span<const std::string_view> names, std::span<Value> values) const {
  if (positional.size() > names.size()) {
    throw Fault("a call has {} arguments, and takes at most {}", positional.size(), names.size());
  }
  std::ranges::copy(positional, values.begin());
  for (size_t i = 0; i < named.size(); i += 2) {
    heap.step(names.size());
    const size_t index = std::ranges::find(names, named[i].view()) - names.begin();
    if (index == names.size() || index < positional.size()) {
      throw Fault("the argument '{}' is unknown, or is given twice", named[i].view());
    }
    values[index] = named[i + 1];
  }
}

Function find_builtin(std::span<const Builtin> table, std::string_view name) {
  const auto found = std::ranges::find(table, name, &Builtin::name);
  return found == table.end() ? nullptr : found->function;
}

Value global(Heap& heap, std::string_view name, int64_t now) {
  const Function body = find_builtin(functions, name);
  const bool unsupported = name == "cycler" || name == "joiner" || name == "lipsum";
  return body || unsupported ? function(heap, body, name, integer(now)) : undefined(name);
}

bool is_dict_method(std::string_view name) { return find_builtin(dict_methods, name) || listed(dict_changers, name); }

Value attribute(Heap& heap, const Value& value, std::string_view name) {
  if (value.is(Kind::loop)) return loop_attribute(heap, value, name);
  const bool dict = value.is(Kind::dict);
  Function body = nullptr;
  if (value.is(Kind::string)) {
    body = find_string_method(name);
    if (!body && listed(other_string_methods, name)) return function(heap, nullptr, name, value);
  } else if (dict || value.is_indexed()) {
    // Jinja's sandbox hides the methods that change their object.
    if (listed(dict ? dict_changers : list_changers, name)) return undefined(name);
    body = dict ? find_builtin(dict_methods, name) : find_builtin(list_methods, name);
  }
  return body ? function(heap, body, name, value) : Value{};
}

int64_t as_integer(const Value& value) {
  if (!value.is_whole()) throw Fault("expected an integer, not {}", describe(value));
  return value.integer;
}

std::string_view as_text(const Value& value) {
  if (!value.is(Kind::string)) throw Fault("expected a string, not {}", describe(value));
  return value.view();
}

Items pairs_of(Heap& heap, const Value& dict) {
  if (!dict.is(Kind::dict)) throw Fault("expected a dict, not {}", describe(dict));
  Items pairs(heap, dict.size / 2);
  for (size_t i = 0; i < dict.size; i += 2) pairs.push_back({.kind = Kind::tuple, .size = 2, .items = dict.items + i});
  return pairs;
}

}  // namespace trainer::jinja
