#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>
#include <string_view>
#include <vector>
#include "base/error.h"

/// The Jinja of chat templates, with the settings and additions of Transformers. A template sees its variables and
/// nothing else, and what the variables hold is never evaluated.
namespace trainer::jinja {

using Json = nlohmann::ordered_json;

/// What a template is given. It is not copied. Strings must be UTF-8.
struct Variable {
  std::string_view name;
  const Json* value = nullptr;
  std::span<const Json* const> items;  ///< without `value`, the variable is a list of these
};

/// Bytes of the output.
struct Span {
  size_t begin = 0, end = 0;
};

/// Bytes of the output, and the part of a variable that they belong to.
struct Origin {
  size_t begin = 0, end = 0;
  const Json* source = nullptr;
};

struct Rendering {
  std::string text;

  /// What each `{% generation %}` wrote, in order.
  std::vector<Span> generated;

  /// Where the variables' strings, numbers, booleans and nulls were written, in order and without overlap. A string is
  /// followed through `+`, `~`, slices, `strip`, `split`, `replace`, `join`, `tojson`, macros and the like, so it may
  /// appear in part, or in several pieces. An empty string has no entry.
  std::vector<Origin> origins;

  /// What each pass of a `for` over an object of the variables wrote, such as a message, by the order in which the
  /// passes began. Passes that wrote nothing are left out, and so are those whose text is stored or filtered first.
  std::vector<Origin> passes;
};

/// What one rendering may use. Past any of them it ends with an InputError.
struct Limits {
  int64_t steps = 100'000'000;  ///< statements, expressions, and items or 16 bytes that an operation goes through
  size_t bytes = 1 << 30;       ///< of the output and all values made on the way
};

/// The template called `raise_exception`. The message is the template's own.
class Refusal : public InputError {
 public:
  using InputError::InputError;
};

struct Program;

/// A parsed template. Copies are cheap, and any number of threads may render at once.
class Template {
 public:
  static constexpr size_t max_source_bytes = 1 << 20;
  static constexpr int max_depth =
      200;  ///< of statements and expressions; with macros' calls and values, five times that

  /// Throws an InputError that starts with `name` and the line, for bad syntax and for what is not supported.
  Template(std::string_view source, std::string name);

  /// `now` is for `strftime_now`: seconds since 1970, shown as UTC. A later variable hides an earlier one of its name.
  /// Reuses the memory of `out`. Throws a Refusal, or an InputError that starts with the template's name and the line.
  void render(std::span<const Variable> variables, int64_t now, Rendering& out, const Limits& limits = {}) const;

  /// The text alone, for the members of the object `variables`.
  std::string render(const Json& variables, int64_t now) const;

  bool has_generation_tags() const;

  /// Whether the template has a variable or function of this name, such as "tools" or "strftime_now".
  bool mentions(std::string_view name) const;

  /// Its plain text and its string literals, for finding the markers that it may write.
  std::vector<std::string_view> literals() const;

  const std::string& source() const;
  const std::string& name() const;

 private:
  std::shared_ptr<const Program> program_;
};

}  // namespace trainer::jinja
