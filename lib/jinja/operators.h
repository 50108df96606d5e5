#pragma once

#include "jinja/value.h"

/// Python's operators. Each throws a Fault where Python raises an exception.
namespace trainer::jinja {

enum class Arithmetic { add, subtract, multiply, divide, floor_divide, modulo, power };
enum class Comparison { equal, unequal, less, at_most, greater, at_least, in, not_in };

bool truth(const Value& value);
bool equal(Heap& heap, const Value& left, const Value& right);
bool compare(Heap& heap, Comparison comparison, const Value& left, const Value& right);
Value calculate(Heap& heap, Arithmetic operation, const Value& left, const Value& right);

size_t length(Heap& heap, const Value& value);

/// What a `for` goes through. Empties a generator.
std::span<const Value> iterate(Heap& heap, const Value& value);

/// The value of `key` among alternating keys and values, or null.
const Value* find_key(Heap& heap, std::span<const Value> members, const Value& key);
void set_key(Heap& heap, Items& members, const Value& key, const Value& value);

/// `value[key]`: an item, or else a method, or else undefined.
Value item(Heap& heap, const Value& value, const Value& key);

/// `value[start:stop:step]`, each of which may be none.
Value slice(Heap& heap, const Value& value, const Value& start, const Value& stop, const Value& step);

}  // namespace trainer::jinja
