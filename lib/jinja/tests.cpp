#include "jinja/builtins.h"
#include "jinja/operators.h"

namespace trainer::jinja {
namespace {

template <Kind... kinds>
Value is_one_of(const Call& call) {
  return boolean((call.alone().is(kinds) || ...));
}

template <Comparison comparison>
Value compares(const Call& call) {
  const Value other = call.take("other")[0];
  if (other.is(Kind::absent)) throw Fault("the test needs a value to compare with");
  return boolean(compare(call.heap, comparison, call.self, other));
}

Value leaves(const Call& call, const Value& divisor, int64_t rest) {
  return boolean(equal(call.heap, calculate(call.heap, Arithmetic::modulo, call.self, divisor), integer(rest)));
}

constexpr Builtin tests[] = {
    {"defined", [](const Call& call) { return boolean(!call.alone().is(Kind::undefined)); }},
    {"undefined", is_one_of<Kind::undefined>},
    {"none", is_one_of<Kind::none>},
    {"boolean", is_one_of<Kind::boolean>},
    {"integer", is_one_of<Kind::integer>},
    {"float", is_one_of<Kind::real>},
    {"number", is_one_of<Kind::boolean, Kind::integer, Kind::real>},
    {"string", is_one_of<Kind::string>},
    {"mapping", is_one_of<Kind::dict>},
    {"sequence", is_one_of<Kind::undefined, Kind::string, Kind::list, Kind::tuple, Kind::range, Kind::dict>},
    {"iterable", is_one_of<Kind::undefined, Kind::string, Kind::list, Kind::tuple, Kind::range, Kind::dict, Kind::view,
                           Kind::generator, Kind::loop>},
    {"callable", is_one_of<Kind::undefined, Kind::loop, Kind::macro, Kind::function>},
    {"true", [](const Call& call) { return boolean(call.alone().is(Kind::boolean) && truth(call.self)); }},
    {"false", [](const Call& call) { return boolean(call.alone().is(Kind::boolean) && !truth(call.self)); }},
    {"odd", [](const Call& call) { return leaves(call, integer(2), 1); }},
    {"even", [](const Call& call) { return leaves(call, integer(2), 0); }},
    {"divisibleby", [](const Call& call) { return leaves(call, call.take("num")[0], 0); }},
    {"sameas",
     [](const Call& call) {
       const Value other = call.take("other")[0];
       if (!other.is(Kind::none) && !other.is(Kind::boolean))
         throw Fault("sameas is supported for none, true and false");
       return boolean(call.self.is(other.kind) && truth(call.self) == truth(other));
     }},
    {"in", compares<Comparison::in>},
    {"==", compares<Comparison::equal>},
    {"eq", compares<Comparison::equal>},
    {"equalto", compares<Comparison::equal>},
    {"!=", compares<Comparison::unequal>},
    {"ne", compares<Comparison::unequal>},
    {"<", compares<Comparison::less>},
    {"lt", compares<Comparison::less>},
    {"lessthan", compares<Comparison::less>},
    {"<=", compares<Comparison::at_most>},
    {"le", compares<Comparison::at_most>},
    {">", compares<Comparison::greater>},
    {"gt", compares<Comparison::greater>},
    {"greaterthan", compares<Comparison::greater>},
    {">=", compares<Comparison::at_least>},
    {"ge", compares<Comparison::at_least>},
};

}  // namespace

Function find_test(std::string_view name) { return find_builtin(tests, name); }

}  // namespace trainer::jinja
