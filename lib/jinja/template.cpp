#include "jinja/template.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include "jinja/interpreter.h"

namespace trainer::jinja {

Template::Template(std::string_view source, std::string name) {
  if (source.size() > max_source_bytes) {
    throw InputError("{} has {} bytes, and a template may have at most {}", name, source.size(), max_source_bytes);
  }
  const auto program = std::make_shared<Program>();
  program->source = source;
  program->name = std::move(name);
  try {
    program->tokens = tokenize(source);
    parse(*program);
    place_names(*program);
  } catch (const SyntaxError& error) {
    throw InputError("{}, {}", program->name, error.what());
  }
  program_ = program;
}

void Template::render(std::span<const Variable> variables, int64_t now, Rendering& out, const Limits& limits) const {
  Interpreter interpreter(limits, out);
  try {
    interpreter.run(*program_, variables, now);
  } catch (const Fault& fault) {
    throw InputError("{}, line {}: {}", name(), interpreter.line(), fault.what());
  }
}

std::string Template::render(const Json& variables, int64_t now) const {
  std::vector<Variable> list;
  for (const auto& [name, value] : variables.get_ref<const Json::object_t&>()) list.push_back({name, &value});
  Rendering out;
  render(list, now, out);
  return std::move(out.text);
}

bool Template::has_generation_tags() const { return program_->has_generation_tags; }

bool Template::mentions(std::string_view name) const {
  return std::ranges::find(program_->globals, name) != program_->globals.end();
}

std::vector<std::string_view> Template::literals() const {
  std::vector<std::string_view> texts;
  for (const Token& token : program_->tokens) {
    if (token.type == Token::Type::text || token.type == Token::Type::string) texts.emplace_back(token.text);
  }
  return texts;
}

const std::string& Template::source() const { return program_->source; }

const std::string& Template::name() const { return program_->name; }

}  // namespace trainer::jinja
