#pragma once

#include <array>
#include "jinja/value.h"

/// The filters, tests, methods and functions that a template can call.
namespace trainer::jinja {

struct Call {
  Heap& heap;
  Value self;  ///< what is filtered or tested, or has the method
  std::span<const Value> positional;
  std::span<const Value> named;  ///< names and values, alternating

  /// Puts the arguments in the order of `names`, and refuses any other. Those not given are absent.
  void bind(std::span<const std::string_view> names, std::span<Value> values) const;

  template <class... Names>
  std::array<Value, sizeof...(Names)> take(Names... names) const {
    std::array<Value, sizeof...(Names)> values;
    bind(std::array<std::string_view, sizeof...(Names)>{names...}, values);
    return values;
  }

  /// `self`, for what takes no arguments.
  const Value& alone() const {
    bind({}, {});
    return self;
  }
};

using Function = Value (*)(const Call&);

struct Builtin {
  std::string_view name;
  Function function;
};

/// Null if there is none.
Function find_builtin(std::span<const Builtin> table, std::string_view name);
Function find_filter(std::string_view name);
Function find_test(std::string_view name);
Function find_string_method(std::string_view name);

/// A function, or a method with its object.
struct Bound {
  Function function;  ///< null for one of Python's that is not supported
  std::string_view name;
  Value self;
};

/// The function of this name that every template has, or undefined.
Value global(Heap& heap, std::string_view name, int64_t now);

/// The `loop` of a `for`.
struct Loop {
  size_t index = 0;

  /// Null past the last. A loop's `if` is evaluated no further ahead than is asked for.
  virtual const Value* at(size_t position) = 0;
  virtual size_t size() = 0;

 protected:
  ~Loop() = default;
};

/// Python's attribute of this name: a method, or a member of `loop`. Absent if there is none.
Value attribute(Heap& heap, const Value& value, std::string_view name);

/// Whether `dict.name` is a method, which hides a key of that name.
bool is_dict_method(std::string_view name);

/// Each throws a Fault for another kind of value.
int64_t as_integer(const Value& value);
std::string_view as_text(const Value& value);

/// Python's methods of these names, which filters share.
Value strip(Heap& heap, const Value& string, const Value& characters, bool left = true, bool right = true);
Value replace(Heap& heap, const Value& string, const Value& from, const Value& to, const Value& count);
Items split_lines(Heap& heap, const Value& string, bool keep_ends);
Items pairs_of(Heap& heap, const Value& dict);

}  // namespace trainer::jinja
