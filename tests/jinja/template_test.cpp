#include "jinja/template.h"

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <nlohmann/json.hpp>

namespace trainer::jinja {
namespace {

using Catch::Matchers::ContainsSubstring;

Rendering rendered(std::string_view source, const Json& x = {}, const Limits& limits = {}) {
  const Variable variables[] = {{"x", &x}};
  Rendering out;
  Template(source, "t.jinja").render(variables, 0, out, limits);
  return out;
}

/// The text, with brackets around each of `spans`.
std::string marked(const Rendering& out, const std::vector<Origin>& spans) {
  std::string text = out.text;
  for (auto span = spans.rbegin(); span != spans.rend(); ++span) text.insert(span->end, "»").insert(span->begin, "«");
  return text;
}

std::string times(std::string_view text, int count) {
  std::string all;
  for (int i = 0; i < count; ++i) all += text;
  return all;
}

TEST_CASE("the output's bytes are traced to the values that they came from") {
  const Json x = Json::parse(R"({"a": " one</t>two ", "n": [1.5, null, "q\""], "empty": ""})");
  const std::pair<const char*, const char*> cases[] = {
      {"{{ '<' + x.a|trim + x.empty ~ x.n[0] }}", "<«one</t>two»«1.5»"},
      {"{{ ('[' + x.a + ']').split('</t>')[-1][1:] }}", "«wo »]"},
      {"{{ x.n|tojson }} {{ x.n }}", R"([«1.5», «null», "«q\"»"] [«1.5», «None», '«q"»'])"},
      {"{% macro m(v) %}({{ v }}){% endmacro %}{{ m(x.a)|upper|replace('</T>', '-') }}", "(« ONE»-«TWO »)"},
      {"{{ x.a|length }} {{ x.n[0] + 1 }} {{ x|first }}", "12 2.5 a"},
  };
  for (const auto& [source, expected] : cases) {
    const Rendering out = rendered(source, x);
    CHECK(marked(out, out.origins) == expected);
  }
  CHECK(rendered("{{ x.n|join }}", x).origins.at(2).source == &x["n"][2]);
}

TEST_CASE("a loop's passes over a list of pointers are noted") {
  const Json a = {{"v", "a"}}, silent = Json::object(), b = {{"v", "b"}};
  const Json* items[] = {&a, &silent, &b};
  const Variable variables[] = {{"x", &a}, {.name = "x", .items = items}};
  const Template parsed("<{% for m in x %}{{ m.v }}{{ '.' if m }}{% endfor %}>", "t.jinja");
  Rendering out;
  for (int again = 0; again < 2; ++again) parsed.render(variables, 0, out);
  CHECK(marked(out, out.passes) == "<«a.»«b.»>");
  CHECK(out.passes.at(1).source == &b);
  CHECK((parsed.mentions("x") && !parsed.mentions("m")));
  CHECK(parsed.literals() == std::vector<std::string_view>{"<", ".", ">"});
}

TEST_CASE("an error names the construct and its line") {
  const std::pair<const char*, const char*> cases[] = {
      {"{% include '/etc/passwd' %}", "the tag 'include' is not supported"},
      {"{% import 'a' as b %}", "the tag 'import' is not supported"},
      {"{% call m() %}{% endcall %}", "the tag 'call' is not supported"},
      {"{{ x|wordwrap }}", "the filter 'wordwrap' is not supported"},
      {"{% if true %}{{ x is lower }}{% endif %}", "the test 'lower' is not supported"},
      {"{{ 'a'.zfill(3) }}", "'zfill' is not supported"},
      {"{% for a in x recursive %}{% endfor %}", "a 'recursive' loop is not supported"},
      {"{% macro m() %}{{ varargs }}{% endmacro %}", "a macro's 'varargs' is not supported"},
      {"{% set a %}{% generation %}{% endgeneration %}{% endset %}", "'generation' is not supported in text"},
      {"{{ y.role }}", "cannot read 'role' of 'y', which is undefined"},
      {"{{ 'a' + x }}", "cannot apply + to a string and none"},
      {"{{ 2 ** 64 }}", "an integer does not fit in 64 bits"},
      {"{% if x %}\n\n", "the block has no 'endif'"},
      {"{% if x %}{% endfor %}", "'endfor' does not belong to the block that is open"},
      {"{% break %}", "'break' is outside a loop"},
      {"{{ 'a\n }}", "the string is not closed"},
      {"\xC3(", "the text is not UTF-8"},
  };
  for (const auto& [source, message] : cases) {
    CHECK_THROWS_WITH(rendered(std::string("{# a\r\nb #}\n") + source),
                      ContainsSubstring(std::string("t.jinja, line 3: ") + message));
  }
  CHECK_THROWS_AS(rendered("{{ raise_exception('no') }}"), Refusal);
}

TEST_CASE("depth, steps and memory are limited") {
  const auto fails = [](const std::string& source, const char* message) {
    CHECK_THROWS_WITH(rendered(source, {}, {.steps = 100'000, .bytes = 1 << 20}), ContainsSubstring(message));
  };
  for (const char* opening : {"(", "[", "-", "not ", "1 if 1 else ", "1 + ", "x[", "f("}) {
    fails("{{ " + times(opening, 5000) + "1 }}", "nested more than 200 deep");
  }
  fails(times("{% if x %}", 5000), "nested more than 200 deep");
  fails("{% if x %}" + times("{% elif x %}", 5000), "nested more than 200 deep");
  fails(times("a", 1 << 20) + "a", "at most 1048576");
  fails("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "nested more than 1000 deep");
  const auto grown = [](const std::string& step, int count) {
    return format_text("{{% set n = namespace(v='a') %}}{{% for i in range({}) %}}{{% set n.v = {} %}}{{% endfor %}}",
                       count, step);
  };
  fails(grown("[n.v]", 2000) + "{{ n.v|tojson }}", "nested more than 1000 deep");
  fails(grown("[n.v, n.v]", 60) + "{{ n.v == n.v }}", "more than 100000 steps");
  fails(grown("n.v + n.v", 60), "more than 1048576 bytes");
  fails("{% set r = range(999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "more than 100000 steps");
  fails("{{ ('a' * 9999) * 9999 }}", "more than 1048576 bytes");

  // Appending takes linear memory: copies would need 20 MB.
  CHECK(rendered(grown("n.v ~ 'ten bytes.'", 2000) + "{{ n.v|length }}", {}, {.bytes = 1 << 20}).text == "20001");
}

}  // namespace
}  // namespace trainer::jinja
