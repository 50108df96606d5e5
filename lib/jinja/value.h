#pragma once

#include <algorithm>
#include <memory_resource>
#include <span>
#include <string_view>
#include <vector>
#include "jinja/template.h"

/// Python's values, as a template sees them. All but namespaces, loops and generators are immutable.
namespace trainer::jinja {

/// A mistake found while parsing or rendering. `Template` puts its name and the line in front.
class Fault : public InputError {
 public:
  using InputError::InputError;
};

/// The memory of one rendering, which is freed at its end, and the count of what it has used.
class Heap final : public std::pmr::memory_resource {
 public:
  static constexpr int max_depth = 5 * Template::max_depth;

  explicit Heap(const Limits& limits) : limits_(limits) {}

  void step(size_t count = 1) {
    steps_ += count;
    if (steps_ > static_cast<size_t>(limits_.steps)) out_of_steps();
  }
  void scan(size_t bytes) { step(1 + bytes / 16); }

  /// Never destroyed, so it may own only memory of this heap.
  template <class T, class... Args>
  T* make(Args&&... args) {
    return new (allocate(sizeof(T), alignof(T))) T{std::forward<Args>(args)...};
  }

  /// One level of a recursion.
  class Level {
   public:
    explicit Level(Heap& heap) : heap_(heap) {
      heap.step();
      if (++heap.depth_ > max_depth) too_deep();
    }
    Level(const Level&) = delete;
    ~Level() { --heap_.depth_; }

   private:
    Heap& heap_;
  };

 private:
  [[noreturn]] void out_of_steps() const;
  [[noreturn]] static void too_deep();
  void* do_allocate(size_t bytes, size_t alignment) override;
  void do_deallocate(void*, size_t, size_t) override {}
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  Limits limits_;
  size_t steps_ = 0, bytes_ = 0;
  int depth_ = 0;
  std::pmr::monotonic_buffer_resource memory_{1 << 15};
};

enum class Kind : uint8_t {
  absent,  ///< an argument that was not given
  undefined,
  none,
  boolean,
  integer,
  real,
  string,
  list,
  tuple,
  range,
  view,       ///< a dict's keys, values or items
  generator,  ///< what `map` and `select` give: always true, without a length, and empty once it has been read
  dict,
  space,  ///< a `namespace()`
  loop,
  macro,
  function,
};

class Text;
class Items;
struct Loop;
struct Closure;
struct Bound;

struct Value {
  Kind kind = Kind::absent;
  bool markup = false;  ///< a string from `safe`: `+` escapes the HTML of its other operand
  uint32_t size = 0;    ///< bytes of a string, or of an undefined value's name; items; twice the keys of a dict
  union {
    int64_t integer = 0;
    double real;
    const char* chars;
    const Value* items;  ///< a dict's keys and values alternate
    Value* rest;         ///< the list of what a generator has yet to give
    Items* members;      ///< a namespace's names and values, alternating
    Loop* loop;
    const Closure* closure;
    const Bound* bound;
  };
  union {
    Text* text = nullptr;  ///< what a string lies in, if the template built it
    Items* owner;          ///< likewise for a list
  };
  const Json* source = nullptr;  ///< the part of a variable that this is, or is a substring of

  bool is(Kind other) const { return kind == other; }
  bool given() const { return kind != Kind::absent && kind != Kind::none; }
  bool is_whole() const { return kind == Kind::boolean || kind == Kind::integer; }
  bool is_number() const { return is_whole() || kind == Kind::real; }
  bool is_indexed() const { return kind >= Kind::list && kind <= Kind::range; }
  bool has_items() const { return kind >= Kind::list && kind <= Kind::view; }

  double number() const { return is(Kind::real) ? real : static_cast<double>(integer); }
  std::string_view view() const { return {chars, size}; }
  std::span<const Value> span() const { return {items, size}; }

  /// Bytes of a string, which keep their origins.
  Value substring(size_t begin, size_t end) const {
    Value part = *this;
    part.chars += begin;
    part.size = static_cast<uint32_t>(end - begin);
    return part;
  }
};

inline Value none() { return {.kind = Kind::none}; }
inline Value boolean(bool truth) { return {.kind = Kind::boolean, .integer = truth}; }
inline Value integer(int64_t number) { return {.kind = Kind::integer, .integer = number}; }
inline Value real(double number) { return {.kind = Kind::real, .real = number}; }

/// These two do not copy the text.
inline Value string(std::string_view text) {
  return {.kind = Kind::string, .size = static_cast<uint32_t>(text.size()), .chars = std::to_address(text.begin())};
}
inline Value undefined(std::string_view name = "") {
  return {.kind = Kind::undefined, .size = static_cast<uint32_t>(name.size()), .chars = std::to_address(name.begin())};
}

/// "a string", "an undefined value ('tools')" and so on, for messages.
std::string describe(const Value& value);

/// Builds a string, and notes where its bytes came from.
class Text {
 public:
  explicit Text(Heap& heap, size_t capacity = 0);

  void append(std::string_view bytes);
  void append(const Value& string);

  /// Appends a string by calling `write` on each run of its bytes that has one origin, or none.
  template <class Write>
  void rewrite(const Value& string, Write write) {
    const std::string_view bytes = string.view();
    size_t done = 0;
    const auto piece = [&](size_t end, const Json* source) {
      const size_t begin = size_;
      if (end > done) write(bytes.substr(done, end - done));
      done = end;
      attribute(begin, source);
    };
    if (const Text* from = string.text) {
      const size_t offset = string.chars - from->data_, count = from->origins_.size();
      for (size_t i = from->first_origin(offset); i < count && from->origins_[i].begin < offset + bytes.size(); ++i) {
        const Origin origin = from->origins_[i];
        piece(std::max(origin.begin, offset) - offset, nullptr);
        piece(std::min(origin.end - offset, bytes.size()), origin.source);
      }
    }
    piece(bytes.size(), string.source);
  }

  /// Notes that all from `begin` on came from `source`, which may be null.
  void attribute(size_t begin, const Json* source);

  /// After this, only `joined` may append.
  Value value();

  /// A string that grows by `+` again and again is not copied each time.
  static Value joined(Heap& heap, const Value& left, const Value& right);

  Heap& heap() const { return heap_; }
  size_t size() const { return size_; }
  std::string_view view() const { return {data_, size_}; }
  std::span<const Origin> origins() const { return origins_; }

 private:
  size_t first_origin(size_t offset) const;

  Heap& heap_;
  char* data_;
  size_t size_ = 0, capacity_;
  std::pmr::vector<Origin> origins_;
};

/// Builds a list, a tuple or a dict.
class Items : public std::pmr::vector<Value> {
 public:
  explicit Items(Heap& heap, size_t capacity = 0) : std::pmr::vector<Value>(&heap) { reserve(capacity); }

  /// The items outlive this object, since the heap frees nothing.
  Value value(Kind kind = Kind::list) const {
    return {.kind = kind, .size = static_cast<uint32_t>(size()), .items = data()};
  }

  /// A list that grows by `+` again and again is not copied each time.
  static Value joined(Heap& heap, const Value& left, const Value& right);
};

Value generator(Heap& heap, const Items& items);

/// Strings are not copied.
Value from_json(Heap& heap, const Json& json);

}  // namespace trainer::jinja
