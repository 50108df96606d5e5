#include "jinja/interpreter.h"
#include "jinja/printing.h"

namespace trainer::jinja {

using Type = Expression::Type;

Value Interpreter::evaluate(const Expression& expression) {
  const Heap::Level level(heap_);
  const auto& operands = expression.operands;
  switch (expression.type) {
    case Type::constant:
      return expression.value;
    case Type::name: {
      line_ = expression.line;
      const Value value = read(expression.place);
      return value.is(Kind::absent) ? undefined(expression.value.view()) : value;
    }
    case Type::captured:
      return captured_;
    case Type::list:
    case Type::tuple:
    case Type::dict:
      return evaluate_collection(expression);
    case Type::attribute:
      return evaluate_attribute(expression);
    case Type::slice: {
      const Value parts[] = {evaluate(operands[0]), evaluate(operands[1]), evaluate(operands[2]),
                             evaluate(operands[3])};
      return slice(heap_, parts[0], parts[1], parts[2], parts[3]);
    }
    case Type::call:
    case Type::filter:
    case Type::test:
      return evaluate_call(expression);
    case Type::negation:
      return boolean(!truth(evaluate(operands[0])));
    case Type::minus:
    case Type::plus: {
      const Value value = evaluate(operands[0]);
      if (!value.is_number()) throw Fault("expected a number after the sign, not {}", describe(value));
      return calculate(heap_, Arithmetic::multiply, integer(expression.type == Type::minus ? -1 : 1), value);
    }
    case Type::comparison:
      return evaluate_comparison(expression);
    case Type::both:
    case Type::either:
      for (size_t i = 0;; ++i) {
        const Value value = evaluate(operands[i]);
        if (i + 1 == operands.size() || truth(value) == (expression.type == Type::either)) return value;
      }
    case Type::choice:
      return evaluate(operands[truth(evaluate(operands[1])) ? 0 : 2]);
    case Type::item:
    case Type::arithmetic:
    case Type::concatenation:
      break;
  }
  const Value left = evaluate(operands[0]), right = evaluate(operands[1]);
  if (expression.type == Type::item) return item(heap_, left, right);
  if (expression.type == Type::arithmetic) return calculate(heap_, expression.arithmetic, left, right);
  return Text::joined(heap_, to_string(heap_, left), to_string(heap_, right));
}

Value Interpreter::evaluate_attribute(const Expression& expression) {
  const Value object = evaluate(expression.operands[0]);
  if (!object.is(Kind::dict)) return item(heap_, object, expression.value);
  if (expression.dict_method) return attribute(heap_, object, expression.value.view());
  const Value* found = find_key(heap_, object.span(), expression.value);
  return found ? *found : undefined(expression.value.view());
}

Value Interpreter::evaluate_collection(const Expression& expression) {
  Items items(heap_, expression.operands.size());
  for (const Expression& operand : expression.operands) items.push_back(evaluate(operand));
  if (expression.type != Type::dict) return items.value(expression.type == Type::list ? Kind::list : Kind::tuple);
  Items members(heap_, items.size());
  for (size_t i = 0; i < items.size(); i += 2) set_key(heap_, members, items[i], items[i + 1]);
  return members.value(Kind::dict);
}

Value Interpreter::evaluate_comparison(const Expression& expression) {
  Value left = evaluate(expression.operands[0]);
  for (size_t i = 0; i < expression.comparisons.size(); ++i) {
    const Value right = evaluate(expression.operands[i + 1]);
    if (!compare(heap_, expression.comparisons[i], left, right)) return boolean(false);
    left = right;
  }
  return boolean(true);
}

Value Interpreter::evaluate_call(const Expression& expression, Text* out) {
  const Value first = evaluate(expression.operands[0]);
  const size_t keywords = expression.keywords.size(), positional = expression.operands.size() - 1 - keywords;
  Items arguments(heap_, positional + 2 * keywords);
  for (size_t i = 0; i < positional + keywords; ++i) {
    const Value value = evaluate(expression.operands[i + 1]);
    if (i < positional) {
      arguments.push_back(value);
    } else if (const std::string_view keyword = expression.keywords[i - positional]; !keyword.empty()) {
      arguments.insert(arguments.end(), {string(keyword), value});
    } else {
      for (const Value& pair : pairs_of(heap_, value)) {
        const Value name = string(as_text(pair.items[0]));
        if (find_key(heap_, std::span(arguments).subspan(positional), name)) {
          throw Fault("the argument '{:.60}' is given twice", name.view());
        }
        arguments.insert(arguments.end(), {name, pair.items[1]});
      }
    }
  }
  line_ = expression.line;
  Call call{heap_, first, std::span(arguments).first(positional), std::span(arguments).subspan(positional)};
  if (expression.type != Type::call) {
    if (expression.function) return expression.function(call);
    throw Fault("the {} '{:.60}' is not supported", expression.type == Type::filter ? "filter" : "test",
                expression.value.view());
  }
  if (first.is(Kind::function)) {
    if (!first.bound->function) throw Fault("'{}' is not supported", first.bound->name);
    call.self = first.bound->self;
    return first.bound->function(call);
  }
  if (!first.is(Kind::macro)) throw Fault("cannot call {}", describe(first));
  if (out) {
    call_macro(*first.closure, call, *out);
    return undefined();
  }
  Text text(heap_);
  call_macro(*first.closure, call, text);
  return text.value();
}

}  // namespace trainer::jinja
