#pragma once

#include "jinja/program.h"

namespace trainer::jinja {

/// Reads tokens, and expressions with Jinja's precedence. The tokens must outlive what it returns.
class ExpressionParser {
 public:
  explicit ExpressionParser(std::span<const Token> tokens) : next_(tokens.data()) {}

  const Token& peek() const { return *next_; }
  const Token& take() { return next_->type == Token::Type::end ? *next_ : *next_++; }

  /// For a keyword or a sign.
  bool sees(std::string_view word, int ahead = 0) const;
  bool accept(std::string_view word);
  void expect(std::string_view word);

  const Token& expect(Token::Type type, std::string_view what);
  [[noreturn]] void unexpected(std::string_view wanted) const;

  /// Expressions with commas between them are a tuple. In `if` and `for`, an inline `if` needs brackets.
  Expression expressions(bool inline_if = true);
  Expression expression();

  /// What `set` or `for` assigns to.
  Expression target();
  Expression name();

  /// `name(arguments)`, after the bar.
  Expression filter(Expression input);

  Expression leaf(Expression::Type type, const Value& value = {}) const;

  /// One level of nesting, of expressions or of statements.
  class Level {
   public:
    explicit Level(ExpressionParser& parser);
    Level(const Level&) = delete;
    ~Level() { --depth_; }

   private:
    int& depth_;
  };

 private:
  Expression either();
  Expression both();
  Expression negation();
  Expression comparison();
  Expression arithmetic(int precedence);
  Expression unary(bool with_filters);
  Expression primary();
  Expression number();
  Expression collection(Expression::Type type, std::string_view closing);
  Expression postfix(Expression value);
  Expression subscript(Expression value);
  Expression test(Expression input);
  Expression with_arguments(Expression call);
  Expression over(Expression::Type type, Expression first) const;

  const Token* next_;
  int depth_ = 0;
};

}  // namespace trainer::jinja
