#include "jinja/operators.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <compare>
#include <utility>
#include "base/utf8.h"
#include "jinja/builtins.h"
#include "jinja/characters.h"
#include "jinja/printing.h"

namespace trainer::jinja {
namespace {

std::partial_ordering order(Heap& heap, const Value& left, const Value& right) {
  const Heap::Level level(heap);
  if (left.is_whole() && right.is_whole()) return left.integer <=> right.integer;
  if (left.is_number() && right.is_number()) return left.number() <=> right.number();
  if (left.is(Kind::string) && right.is(Kind::string)) {
    heap.scan(std::min(left.size, right.size));
    return left.view() <=> right.view();
  }
  if (left.kind != right.kind || !(left.is(Kind::list) || left.is(Kind::tuple))) {
    throw Fault("cannot compare {} with {}", describe(left), describe(right));
  }
  for (size_t i = 0; i < std::min(left.size, right.size); ++i) {
    if (!equal(heap, left.items[i], right.items[i])) return order(heap, left.items[i], right.items[i]);
  }
  return left.size <=> right.size;
}

void check_key(const Value& key) {
  if (key.is(Kind::list) || key.is(Kind::dict)) throw Fault("{} cannot be a key", describe(key));
}

bool contains(Heap& heap, const Value& whole, const Value& part) {
  if (whole.is(Kind::string)) {
    if (!part.is(Kind::string)) throw Fault("cannot look for {} in a string", describe(part));
    heap.scan(whole.size);
    return find_text(whole.view(), part.view()) != std::string_view::npos;
  }
  if (whole.is(Kind::dict)) {
    check_key(part);
    return find_key(heap, whole.span(), part) != nullptr;
  }
  const auto items = iterate(heap, whole);
  const auto found = std::ranges::find_if(items, [&](const Value& one) { return equal(heap, one, part); });
  if (found == items.end()) return false;
  if (whole.is(Kind::generator)) {
    *whole.rest = {.kind = Kind::list, .size = static_cast<uint32_t>(items.end() - found - 1), .items = &*found + 1};
  }
  return true;
}

Value calculate_real(Arithmetic operation, double left, double right) {
  if (operation == Arithmetic::add) return real(left + right);
  if (operation == Arithmetic::subtract) return real(left - right);
  if (operation == Arithmetic::multiply) return real(left * right);
  if (operation == Arithmetic::power) {
    const double result = std::pow(left, right);
    if (!std::isfinite(result)) throw Fault("{} ** {} is not a finite number", left, right);
    return real(result);
  }
  if (right == 0) throw Fault("division by zero");
  if (operation == Arithmetic::divide) return real(left / right);
  double rest = std::fmod(left, right);
  if (rest != 0 && (rest < 0) != (right < 0)) rest += right;
  if (operation == Arithmetic::modulo) return real(std::copysign(rest, right));
  return real(std::copysign(std::round((left - rest) / right), left / right));
}

Value calculate_whole(Arithmetic operation, int64_t left, int64_t right) {
  int64_t result = 1;
  bool overflow = false;
  if (operation == Arithmetic::add) {
    overflow = __builtin_add_overflow(left, right, &result);
  } else if (operation == Arithmetic::subtract) {
    overflow = __builtin_sub_overflow(left, right, &result);
  } else if (operation == Arithmetic::multiply) {
    overflow = __builtin_mul_overflow(left, right, &result);
  } else if (operation == Arithmetic::power) {
    for (; right > 0 && !overflow; right /= 2) {
      if (right % 2 == 1) overflow = __builtin_mul_overflow(result, left, &result);
      if (right > 1) overflow |= __builtin_mul_overflow(left, left, &left);
    }
  } else {
    if (right == 0) throw Fault("division by zero");
    overflow = left == INT64_MIN && right == -1;
    if (!overflow) {
      const bool down = left % right != 0 && (left < 0) != (right < 0);
      result = operation == Arithmetic::modulo ? left % right + (down ? right : 0) : left / right - int64_t{down};
    }
  }
  if (overflow) throw Fault("an integer does not fit in 64 bits");
  return integer(result);
}

bool can_repeat(const Value& value) { return value.is(Kind::string) || value.is(Kind::list) || value.is(Kind::tuple); }

Value repeated(Heap& heap, const Value& value, int64_t times) {
  times = value.size == 0 ? 0 : std::clamp<int64_t>(times, 0, INT32_MAX);
  heap.step(times);
  if (value.is(Kind::string)) {
    Text out(heap, times * value.size);
    for (int64_t i = 0; i < times; ++i) out.append(value);
    return out.value();
  }
  Items out(heap, times * value.size);
  for (int64_t i = 0; i < times; ++i) out.insert(out.end(), value.items, value.items + value.size);
  return out.value(value.kind);
}

/// The offset of the character `count` characters after the one at `from`.
size_t advance(std::string_view text, size_t from, int64_t count) {
  for (; count > 0; --count) from += char_size(text[from]);
  return from;
}

}  // namespace

bool truth(const Value& value) {
  if (value.kind <= Kind::none) return false;
  if (value.is_whole()) return value.integer != 0;
  if (value.is(Kind::real)) return value.real != 0;
  return value.size > 0 || !(value.is(Kind::string) || value.has_items() || value.is(Kind::dict));
}

bool equal(Heap& heap, const Value& left, const Value& right) {
  if (left.is(Kind::string) && right.is(Kind::string)) {
    heap.scan(left.size == right.size ? left.size : 0);
    return left.view() == right.view();
  }
  const Heap::Level level(heap);
  if (left.is_number() && right.is_number()) return order(heap, left, right) == 0;
  if (left.kind != right.kind) return false;
  if (left.kind <= Kind::none) return true;
  if (left.is_indexed()) {
    return std::ranges::equal(left.span(), right.span(),
                              [&](const Value& a, const Value& b) { return equal(heap, a, b); });
  }
  if (left.is(Kind::space)) return left.members == right.members;
  if (!left.is(Kind::dict)) throw Fault("comparing {} with another is not supported", describe(left));
  if (left.size != right.size) return false;
  for (size_t i = 0; i < left.size; i += 2) {
    const Value* other = find_key(heap, right.span(), left.items[i]);
    if (!other || !equal(heap, left.items[i + 1], *other)) return false;
  }
  return true;
}

bool compare(Heap& heap, Comparison comparison, const Value& left, const Value& right) {
  switch (comparison) {
    case Comparison::equal:
      return equal(heap, left, right);
    case Comparison::unequal:
      return !equal(heap, left, right);
    case Comparison::less:
      return order(heap, left, right) < 0;
    case Comparison::at_most:
      return order(heap, left, right) <= 0;
    case Comparison::greater:
      return order(heap, left, right) > 0;
    case Comparison::at_least:
      return order(heap, left, right) >= 0;
    default:
      return contains(heap, right, left) == (comparison == Comparison::in);
  }
}

Value calculate(Heap& heap, Arithmetic operation, const Value& left, const Value& right) {
  if (left.is_number() && right.is_number()) {
    const bool whole = left.is_whole() && right.is_whole() && operation != Arithmetic::divide &&
                       (operation != Arithmetic::power || right.integer >= 0);
    return whole ? calculate_whole(operation, left.integer, right.integer)
                 : calculate_real(operation, left.number(), right.number());
  }
  if (operation == Arithmetic::add && left.kind == right.kind && can_repeat(left)) {
    if (!left.is(Kind::string)) return Items::joined(heap, left, right);
    if (!left.markup && !right.markup) return Text::joined(heap, left, right);
    Value sum = Text::joined(heap, escaped(heap, left), escaped(heap, right));
    sum.markup = true;
    return sum;
  }
  if (operation == Arithmetic::multiply) {
    if (can_repeat(left) && right.is_whole()) return repeated(heap, left, right.integer);
    if (can_repeat(right) && left.is_whole()) return repeated(heap, right, left.integer);
  }
  if (operation == Arithmetic::modulo && left.is(Kind::string)) {
    return percent_format(heap, left, right.is(Kind::tuple) ? right.span() : std::span(&right, 1));
  }
  static constexpr std::array signs = {"+", "-", "*", "/", "//", "%", "**"};
  throw Fault("cannot apply {} to {} and {}", signs[static_cast<size_t>(operation)], describe(left), describe(right));
}

size_t length(Heap& heap, const Value& value) {
  if (value.is(Kind::undefined)) return 0;
  if (value.has_items()) return value.size;
  if (value.is(Kind::dict)) return value.size / 2;
  if (!value.is(Kind::string)) throw Fault("{} has no length", describe(value));
  heap.scan(value.size);
  return count_characters(value.view());
}

std::span<const Value> iterate(Heap& heap, const Value& value) {
  if (value.has_items()) return value.span();
  if (value.is(Kind::undefined)) return {};
  if (value.is(Kind::generator)) return {value.rest->items, std::exchange(value.rest->size, 0)};
  if (!value.is(Kind::dict) && !value.is(Kind::string)) throw Fault("cannot loop over {}", describe(value));
  Items items(heap, length(heap, value));
  for (size_t at = 0; at < value.size;) {
    const size_t next = at + (value.is(Kind::dict) ? 2 : char_size(value.chars[at]));
    items.push_back(value.is(Kind::dict) ? value.items[at] : value.substring(at, next));
    items.back().markup = false;
    at = next;
  }
  return items.value().span();
}

const Value* find_key(Heap& heap, std::span<const Value> members, const Value& key) {
  for (size_t i = 0; i < members.size(); i += 2) {
    if (equal(heap, members[i], key)) return &members[i + 1];
  }
  return nullptr;
}

void set_key(Heap& heap, Items& members, const Value& key, const Value& value) {
  check_key(key);
  if (const Value* found = find_key(heap, members, key)) {
    members[found - members.data()] = value;
  } else {
    members.insert(members.end(), {key, value});
  }
}

Value item(Heap& heap, const Value& value, const Value& key) {
  const bool named = key.is(Kind::string);
  if (value.is(Kind::dict) || value.is(Kind::space)) {
    const auto members = value.is(Kind::dict) ? value.span() : std::span<const Value>(*value.members);
    if (const Value* found = find_key(heap, members, key)) return *found;
  } else if (value.is(Kind::undefined)) {
    throw Fault("cannot read {} of {}", named ? format_text("'{:.60}'", key.view()) : "an item", describe(value));
  } else if (key.is_whole() && (value.is_indexed() || value.is(Kind::string))) {
    const auto count = static_cast<int64_t>(length(heap, value));
    if (key.integer < -count || key.integer >= count) return undefined();
    const int64_t index = key.integer < 0 ? key.integer + count : key.integer;
    if (value.is_indexed()) return value.items[index];
    const size_t at = advance(value.view(), 0, index);
    return value.substring(at, at + char_size(value.chars[at]));
  }
  if (!named) return undefined();
  const Value found = attribute(heap, value, key.view());
  return found.is(Kind::absent) ? undefined(key.view()) : found;
}

Value slice(Heap& heap, const Value& value, const Value& start, const Value& stop, const Value& step) {
  if (!value.is_indexed() && !value.is(Kind::string)) throw Fault("cannot slice {}", describe(value));
  const auto count = static_cast<int64_t>(length(heap, value));
  const int64_t stride = step.given() ? std::clamp<int64_t>(as_integer(step), -count - 1, count + 1) : 1;
  if (stride == 0) throw Fault("the step of a slice cannot be 0");
  const int64_t low = stride > 0 ? 0 : -1, high = count + low;
  const auto bound = [&](const Value& index, int64_t otherwise) {
    if (!index.given()) return otherwise;
    return std::clamp(as_integer(index) < 0 ? index.integer + count : index.integer, low, high);
  };
  const int64_t first = bound(start, stride > 0 ? low : high), end = bound(stop, stride > 0 ? high : low);
  if (stride == 1) {
    const int64_t size = std::max<int64_t>(end - first, 0);
    if (value.is_indexed())
      return {.kind = value.kind, .size = static_cast<uint32_t>(size), .items = value.items + first};
    const size_t begin = advance(value.view(), 0, first);
    return value.substring(begin, advance(value.view(), begin, size));
  }
  const auto all = iterate(heap, value);
  Items chosen(heap, all.size() / std::abs(stride) + 1);
  for (int64_t i = first; stride > 0 ? i < end : i > end; i += stride) chosen.push_back(all[i]);
  return value.is_indexed() ? chosen.value(value.kind) : join(heap, chosen, string(""));
}

}  // namespace trainer::jinja
