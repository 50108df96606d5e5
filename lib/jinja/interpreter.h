#pragma once

#include "jinja/program.h"

namespace trainer::jinja {

struct Frame {
  Value* slots;
  const Frame* outer;
};

struct Closure {
  const Statement* macro;
  const Frame* frame;
};

/// One rendering. statements.cpp and expressions.cpp each have a half of it.
class Interpreter {
 public:
  Interpreter(const Limits& limits, Rendering& result) : heap_(limits), result_(result) {}

  void run(const Program& program, std::span<const Variable> variables, int64_t now);

  /// Where it is, or was when it threw.
  int line() const { return line_; }

 private:
  enum class Flow { onward, leave_loop, next_pass };
  class Passes;

  const Frame* new_frame(size_t slots, const Frame* outer);
  Value read(const Place& place) const;
  void assign(const Expression& target, const Value& value);
  void enter(const Block& block);
  Flow execute(const Block& block, Text& out);
  Flow execute(const Statement& statement, Text& out);
  Flow execute_loop(const Statement& loop, Text& out);
  Flow execute_capture(const Statement& statement, Text& out);
  void execute_generation(const Statement& statement, Text& out);
  void call_macro(const Closure& closure, const Call& call, Text& out);

  Value evaluate(const Expression& expression);
  Value evaluate_attribute(const Expression& expression);
  Value evaluate_collection(const Expression& expression);
  Value evaluate_comparison(const Expression& expression);

  /// With `out`, a macro writes there, and the result is undefined.
  Value evaluate_call(const Expression& expression, Text* out = nullptr);

  Heap heap_;
  Rendering& result_;
  Text output_{heap_, 1 << 12};
  Items globals_{heap_};
  const Frame* frame_ = nullptr;
  Value captured_;
  int line_ = 1;
};

}  // namespace trainer::jinja
