#include "weights/pickle.h"

#include <map>

#include "base/sizes.h"

namespace trainer {
namespace {

using Kind = PickleValue::Kind;

/// A tensor takes about 35.
constexpr int64_t max_instructions = 4'000'000;

[[noreturn]] void malformed() { throw FormatError("is damaged, or holds a pickle that is not a state dict's"); }

// clang-format off
/// The opcodes, under the names of Python's pickletools.
enum class Op : uint8_t {
  mark = '(', stop = '.', none = 'N', binint = 'J', binint1 = 'K', binint2 = 'M', binfloat = 'G', binpersid = 'Q',
  binstring = 'T', short_binstring = 'U', binunicode = 'X', binbytes = 'B', short_binbytes = 'C', global = 'c',
  reduce = 'R', build = 'b', append = 'a', appends = 'e', setitem = 's', setitems = 'u', tuple = 't',
  empty_tuple = ')', empty_list = ']', empty_dict = '}', binget = 'h', long_binget = 'j', binput = 'q',
  long_binput = 'r', proto = 0x80, newobj = 0x81, tuple1 = 0x85, tuple2 = 0x86, tuple3 = 0x87, newtrue = 0x88,
  newfalse = 0x89, long1 = 0x8A, short_binunicode = 0x8C, stack_global = 0x93, memoize = 0x94, frame = 0x95,
};
// clang-format on

/// The pickle's stack machine, with values in place of objects.
class Machine {
 public:
  Machine(ByteCursor& bytes, std::deque<PickleValue>& values) : bytes_(bytes), values_(values) {}

  const PickleValue* run() {
    for (int64_t count = 0; count < max_instructions; ++count) {
      const auto op = static_cast<Op>(bytes_.take<uint8_t>());
      if (op == Op::stop) return top();
      if (!push_literal(op)) step(op);
    }
    throw FormatError("holds a pickle above the limit of {} instructions", format_count(max_instructions));
  }

 private:
  // clang-format off
  bool push_literal(Op op) {
    switch (op) {
      case Op::none: push({}); break;
      case Op::newtrue: case Op::newfalse: push({Kind::integer, op == Op::newtrue}); break;
      case Op::binint: push({Kind::integer, bytes_.take<int32_t>()}); break;
      case Op::binint1: push({Kind::integer, bytes_.take<uint8_t>()}); break;
      case Op::binint2: push({Kind::integer, bytes_.take<uint16_t>()}); break;
      case Op::long1: push_long(bytes_.take(bytes_.take<uint8_t>())); break;
      case Op::binfloat: push({Kind::opaque, 0, bytes_.take(8)}); break;
      case Op::binunicode: case Op::binstring: case Op::binbytes:
        push({Kind::text, 0, bytes_.take(bytes_.take<uint32_t>())}); break;
      case Op::short_binunicode: case Op::short_binstring: case Op::short_binbytes:
        push({Kind::text, 0, bytes_.take(bytes_.take<uint8_t>())}); break;
      case Op::empty_tuple: case Op::empty_list: push({Kind::sequence}); break;
      case Op::empty_dict: push({Kind::dictionary}); break;
      default: return false;
    }
    return true;
  }

  void step(Op op) {
    switch (op) {
      case Op::proto: bytes_.take(1); break;
      case Op::frame: bytes_.take(8); break;
      case Op::mark: marks_.push_back(stack_.size()); break;
      case Op::tuple: gather(Kind::sequence, pop_mark()); break;
      case Op::tuple1: gather(Kind::sequence, 1); break;
      case Op::tuple2: gather(Kind::sequence, 2); break;
      case Op::tuple3: gather(Kind::sequence, 3); break;
      case Op::append: case Op::setitem: extend(op == Op::append ? 1 : 2); break;
      case Op::appends: case Op::setitems: extend(pop_mark()); break;
      case Op::global:
        push({Kind::text, 0, bytes_.take_line()});
        push({Kind::text, 0, bytes_.take_line()});
        [[fallthrough]];
      case Op::stack_global: gather(Kind::global, 2); break;
      case Op::reduce: case Op::newobj: gather(Kind::call, 2); break;
      case Op::binpersid: gather(Kind::persistent, 1); break;
      case Op::build: pop(1); break;  // An object's attributes, such as the versions of a state dict's modules.
      case Op::binput: remember(bytes_.take<uint8_t>()); break;
      case Op::long_binput: remember(bytes_.take<uint32_t>()); break;
      case Op::memoize: remember(memo_.size()); break;
      case Op::binget: recall(bytes_.take<uint8_t>()); break;
      case Op::long_binget: recall(bytes_.take<uint32_t>()); break;
      default: throw FormatError("is damaged, or holds more than a state dict: its pickle has the opcode {:#04x}",
                                 static_cast<int>(op));
    }
  }
  // clang-format on

  void push(PickleValue value) { stack_.push_back(&values_.emplace_back(std::move(value))); }

  void push_long(std::string_view digits) {
    if (digits.size() > sizeof(int64_t)) return push({Kind::opaque, 0, digits});
    int64_t value = !digits.empty() && (digits.back() & 0x80) != 0 ? -1 : 0;
    digits.copy(reinterpret_cast<char*>(&value), digits.size());
    push({Kind::integer, value});
  }

  PickleValue* top() const {
    if (stack_.empty()) malformed();
    return stack_.back();
  }

  std::vector<const PickleValue*> pop(size_t count) {
    if (count > stack_.size()) malformed();
    std::vector<const PickleValue*> items(stack_.end() - count, stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  /// Returns the number of values above the mark.
  size_t pop_mark() {
    if (marks_.empty() || marks_.back() > stack_.size()) malformed();
    const size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return count;
  }

  void gather(Kind kind, size_t count) { push({.kind = kind, .items = pop(count)}); }

  void extend(size_t count) {
    const std::vector<const PickleValue*> items = pop(count);
    top()->items.insert(top()->items.end(), items.begin(), items.end());
  }

  void remember(size_t slot) { memo_[slot] = top(); }

  void recall(size_t slot) {
    const auto found = memo_.find(slot);
    if (found == memo_.end()) malformed();
    stack_.push_back(found->second);
  }

  ByteCursor& bytes_;
  std::deque<PickleValue>& values_;
  std::vector<PickleValue*> stack_;
  std::vector<size_t> marks_;
  std::map<size_t, PickleValue*> memo_;
};

}  // namespace

const PickleValue& PickleValue::at(size_t index) const {
  if (index >= items.size()) malformed();
  return *items[index];
}

int64_t PickleValue::as_integer() const {
  if (kind != Kind::integer) malformed();
  return integer;
}

std::string_view PickleValue::as_text() const {
  // Many values may share one text, so a long one could be copied out of all proportion to the file.
  constexpr size_t max_bytes = 4096;
  if (kind != Kind::text || text.size() > max_bytes) malformed();
  return text;
}

std::string PickleValue::as_global() const {
  if (kind != Kind::global) malformed();
  return format_text("{}.{}", at(0).as_text(), at(1).as_text());
}

Pickle::Pickle(ByteCursor& bytes) : root_(Machine(bytes, values_).run()) {}

}  // namespace trainer
