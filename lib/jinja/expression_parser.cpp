#include "jinja/expression_parser.h"

#include <algorithm>
#include <charconv>

namespace trainer::jinja {
namespace {

using Type = Expression::Type;

void add(Expression& parent, Expression operand) {
  parent.height = std::max(parent.height, operand.height + 1);
  if (parent.height > Template::max_depth) throw too_deep(parent.line);
  parent.operands.push_back(std::move(operand));
}

struct Sign {
  std::string_view text;
  int precedence;
  Arithmetic operation;
};

constexpr Sign signs[] = {
    {"+", 0, Arithmetic::add},      {"-", 0, Arithmetic::subtract}, {"~", 1, {}},
    {"*", 2, Arithmetic::multiply}, {"/", 2, Arithmetic::divide},   {"//", 2, Arithmetic::floor_divide},
    {"%", 2, Arithmetic::modulo},   {"**", 3, Arithmetic::power}};

}  // namespace

ExpressionParser::Level::Level(ExpressionParser& parser) : depth_(parser.depth_) {
  if (++depth_ > Template::max_depth) throw too_deep(parser.peek().line);
}

bool ExpressionParser::sees(std::string_view word, int ahead) const {
  const Token& token = next_->type == Token::Type::end ? *next_ : next_[ahead];
  return (token.type == Token::Type::name || token.type == Token::Type::sign) && token.text == word;
}

bool ExpressionParser::accept(std::string_view word) {
  if (!sees(word)) return false;
  take();
  return true;
}

void ExpressionParser::expect(std::string_view word) {
  if (!accept(word)) unexpected(format_text("'{}'", word));
}

const Token& ExpressionParser::expect(Token::Type type, std::string_view what) {
  if (peek().type != type) unexpected(what);
  return take();
}

void ExpressionParser::unexpected(std::string_view wanted) const {
  throw SyntaxError(peek().line, "expected {}, not '{:.40}'", wanted, peek().text);
}

Expression ExpressionParser::leaf(Type type, const Value& value) const {
  return {.type = type, .line = peek().line, .value = value};
}

Expression ExpressionParser::over(Type type, Expression first) const {
  Expression parent = leaf(type);
  add(parent, std::move(first));
  return parent;
}

Expression ExpressionParser::expressions(bool inline_if) {
  Expression first = inline_if ? expression() : either();
  if (!sees(",")) return first;
  Expression tuple = over(Type::tuple, std::move(first));
  while (accept(",") && peek().type != Token::Type::close && !sees(")"))
    add(tuple, inline_if ? expression() : either());
  return tuple;
}

Expression ExpressionParser::name() { return leaf(Type::name, string(expect(Token::Type::name, "a name").text)); }

Expression ExpressionParser::target() {
  const Level level(*this);
  const auto one = [&] {
    if (accept("(")) {
      Expression inner = target();
      expect(")");
      return inner;
    }
    Expression variable = name();
    if (!accept(".")) return variable;
    Expression member = over(Type::attribute, std::move(variable));
    member.value = name().value;
    return member;
  };
  Expression first = one();
  if (!sees(",")) return first;
  Expression tuple = over(Type::tuple, std::move(first));
  while (accept(",") && !sees(")")) add(tuple, one());
  return tuple;
}

Expression ExpressionParser::expression() {
  const Level level(*this);
  Expression value = either();
  while (accept("if")) {
    value = over(Type::choice, std::move(value));
    add(value, either());
    add(value, accept("else") ? expression() : leaf(Type::constant, undefined()));
  }
  return value;
}

Expression ExpressionParser::either() {
  Expression value = both();
  if (sees("or")) value = over(Type::either, std::move(value));
  while (accept("or")) add(value, both());
  return value;
}

Expression ExpressionParser::both() {
  Expression value = negation();
  if (sees("and")) value = over(Type::both, std::move(value));
  while (accept("and")) add(value, negation());
  return value;
}

Expression ExpressionParser::negation() {
  if (!accept("not")) return comparison();
  const Level level(*this);
  return over(Type::negation, negation());
}

Expression ExpressionParser::comparison() {
  static constexpr std::array<std::string_view, 8> words = {"==", "!=", "<", "<=", ">", ">=", "in", "not"};
  Expression value = arithmetic(0);
  for (bool first = true;; first = false) {
    const auto word = std::ranges::find_if(words, [&](std::string_view one) { return sees(one); });
    if (word == words.end() || (sees("not") && !sees("in", 1))) return value;
    if (take().text == "not") take();
    if (first) value = over(Type::comparison, std::move(value));
    value.comparisons.push_back(static_cast<Comparison>(word - words.begin()));
    add(value, arithmetic(0));
  }
}

Expression ExpressionParser::arithmetic(int precedence) {
  Expression value = unary(true);
  while (true) {
    const Sign* sign = std::ranges::find_if(signs, [&](const Sign& one) { return sees(one.text); });
    if (sign == std::end(signs) || sign->precedence < precedence) return value;
    value = over(take().text == "~" ? Type::concatenation : Type::arithmetic, std::move(value));
    value.arithmetic = sign->operation;
    add(value, arithmetic(sign->precedence + 1));
  }
}

Expression ExpressionParser::unary(bool with_filters) {
  const auto signed_value = [&] {
    const Level level(*this);
    const Type type = take().text == "-" ? Type::minus : Type::plus;
    return over(type, unary(false));
  };
  Expression value = postfix(sees("-") || sees("+") ? signed_value() : primary());
  while (with_filters && (sees("|") || sees("is") || sees("("))) {
    if (accept("|")) {
      value = filter(std::move(value));
    } else {
      value = accept("is") ? test(std::move(value)) : with_arguments(over(Type::call, std::move(value)));
    }
  }
  return value;
}

Expression ExpressionParser::primary() {
  if (accept("true") || accept("True")) return leaf(Type::constant, boolean(true));
  if (accept("false") || accept("False")) return leaf(Type::constant, boolean(false));
  if (accept("none") || accept("None")) return leaf(Type::constant, none());
  if (accept("[")) return collection(Type::list, "]");
  if (accept("{")) return collection(Type::dict, "}");
  if (accept("(")) {
    Expression inner = sees(")") ? leaf(Type::tuple) : expressions();
    expect(")");
    return inner;
  }
  if (peek().type == Token::Type::name) return name();
  if (peek().type == Token::Type::integer || peek().type == Token::Type::real) return number();
  return leaf(Type::constant, string(expect(Token::Type::string, "a value").text));
}

Expression ExpressionParser::number() {
  const Token& token = take();
  const char *begin = token.text.data(), *end = begin + token.text.size();
  Value value = token.type == Token::Type::real ? real(0) : integer(0);
  const auto read =
      value.is(Kind::real) ? std::from_chars(begin, end, value.real) : std::from_chars(begin, end, value.integer);
  if (read.ec != std::errc()) throw SyntaxError(token.line, "the number {:.40} does not fit in 64 bits", token.text);
  return leaf(Type::constant, value);
}

Expression ExpressionParser::collection(Type type, std::string_view closing) {
  Expression items = leaf(type);
  while (!sees(closing)) {
    add(items, expression());
    if (type == Type::dict) {
      expect(":");
      add(items, expression());
    }
    if (!accept(",")) break;
  }
  expect(closing);
  return items;
}

Expression ExpressionParser::postfix(Expression value) {
  while (true) {
    if (sees("(")) {
      value = with_arguments(over(Type::call, std::move(value)));
    } else if (accept("[")) {
      value = subscript(std::move(value));
    } else if (!accept(".")) {
      return value;
    } else if (peek().type == Token::Type::integer) {
      value = over(Type::item, std::move(value));
      add(value, number());
    } else {
      value = over(Type::attribute, std::move(value));
      value.value = name().value;
      value.dict_method = is_dict_method(value.value.view());
    }
  }
}

Expression ExpressionParser::subscript(Expression value) {
  const auto bound = [&] { return sees(":") || sees("]") ? leaf(Type::constant, none()) : expression(); };
  if (sees("]")) unexpected("an index");
  value = over(Type::item, std::move(value));
  add(value, bound());
  if (accept(":")) {
    value.type = Type::slice;
    add(value, bound());
    add(value, accept(":") ? bound() : leaf(Type::constant, none()));
  }
  expect("]");
  return value;
}

Expression ExpressionParser::filter(Expression input) {
  Expression call = over(Type::filter, std::move(input));
  call.value = name().value;
  call.function = find_filter(call.value.view());
  return sees("(") ? with_arguments(std::move(call)) : std::move(call);
}

Expression ExpressionParser::test(Expression input) {
  const bool negated = accept("not");
  Expression call = over(Type::test, std::move(input));
  call.value = name().value;
  call.function = find_test(call.value.view());
  const bool word_or_literal = peek().type >= Token::Type::name && peek().type <= Token::Type::real;
  if (sees("(")) {
    call = with_arguments(std::move(call));
  } else if ((word_or_literal || sees("[") || sees("{")) && !sees("else") && !sees("or") && !sees("and")) {
    add(call, postfix(primary()));
  }
  return negated ? over(Type::negation, std::move(call)) : std::move(call);
}

Expression ExpressionParser::with_arguments(Expression call) {
  expect("(");
  while (!sees(")")) {
    if (sees("*")) throw SyntaxError(peek().line, "'*' before an argument is not supported");
    if (accept("**")) {
      call.keywords.emplace_back();
    } else if (!call.keywords.empty() || sees("=", 1)) {
      call.keywords.push_back(name().value.view());
      expect("=");
    }
    add(call, expression());
    if (!accept(",")) break;
  }
  expect(")");
  return call;
}

}  // namespace trainer::jinja
