#pragma once

#include <optional>
#include <string>
#include <vector>
#include "jinja/builtins.h"
#include "jinja/lexer.h"
#include "jinja/operators.h"

/// A template's syntax tree.
namespace trainer::jinja {

/// Where a name's value is. The template and each call of a macro have a frame of slots.
struct Place {
  static constexpr int global = -1, nowhere = -2;

  int frame = nowhere;  ///< 0 is the current frame, 1 the one that its macro was defined in, and so on
  size_t slot = 0;      ///< or the index in `Program::globals`
};

struct Expression {
  enum class Type {
    constant,
    name,
    captured,  ///< what the body of a block `set` or `filter` wrote
    list,
    tuple,
    dict,
    attribute,
    item,
    slice,
    call,
    filter,
    test,
    negation,  ///< not
    minus,
    plus,
    arithmetic,
    concatenation,
    comparison,
    both,    ///< and
    either,  ///< or
    choice,  ///< operands[0] if operands[1] else operands[2]
  };

  Type type = Type::constant;
  int line = 0;
  int height = 1;
  Value value;  ///< the constant; or the name of the variable, attribute, filter or test
  std::vector<Expression> operands;
  std::vector<std::string_view> keywords;  ///< the names of a call's last operands; empty for **dict
  std::vector<Comparison> comparisons;     ///< between the operands
  Arithmetic arithmetic = Arithmetic::add;
  Function function = nullptr;  ///< the filter or test, if it is supported
  bool dict_method = false;     ///< whether the attribute hides a dict's key
  Place place;
};

struct Statement;

struct Block {
  /// A name that a scope sets starts with its value outside, each time that the scope is entered.
  struct Start {
    size_t slot;
    Place from;
  };

  std::vector<Statement> statements;
  std::vector<Start> starts;
};

struct Statement {
  enum class Type { print, branch, loop, set, set_block, filter_block, macro, generation, leave_loop, next_pass };

  Type type = Type::print;
  int line = 0;
  Expression target;  ///< a name, a tuple of targets, or a namespace's attribute
  Expression value;   ///< what is printed, tested, looped over or assigned
  Block body, otherwise;

  /// A loop's `if`, which has the loop's target under slots of its own.
  struct Condition {
    Expression target, test;
  };
  std::optional<Condition> condition;
  size_t loop_slot = 0;

  std::vector<std::string_view> parameters;  ///< a macro's, in its first slots
  std::vector<Expression> defaults;          ///< of the last parameters
  size_t slots = 0;
};

struct Program {
  std::string source, name;
  std::vector<Token> tokens;  ///< they hold the text that the tree points to
  Block body;
  size_t slots = 0;
  std::vector<std::string_view> globals;  ///< the variables and functions that it takes from outside
  bool has_generation_tags = false;
};

/// Builds `program.body` from `program.tokens`. Throws a SyntaxError.
void parse(Program& program);

/// Gives every name its place, by Jinja's rules of scope. Throws a SyntaxError.
void place_names(Program& program);

}  // namespace trainer::jinja
