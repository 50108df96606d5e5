#include <nlohmann/json.hpp>

#include "jinja/template.h"

/// A template may be refused. What it writes is UTF-8, and its origins lie within it, in order.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace trainer;
  static const auto given = jinja::Json::parse(R"({"s": " Hé <b>ΟΣ\n😀", "t": "a,b,,c", "i": 3, "j": -7, "f": 2.5,
      "nothing": null, "words": ["b", "A", "", "é"], "numbers": [3, 1, 2], "d": {"b": 1, "A": [0.1, true], "items": {}},
      "rows": [{"role": "user", "n": 2}, {"role": "tool", "x": {"y": "z"}}]})");
  std::vector<jinja::Variable> variables;
  for (const auto& [name, value] : given.get_ref<const jinja::Json::object_t&>()) variables.push_back({name, &value});
  jinja::Rendering out;
  try {
    const jinja::Template parsed({reinterpret_cast<const char*>(data), size}, "template");
    parsed.render(variables, 0, out, {.steps = 50'000, .bytes = 1 << 20});
  } catch (const InputError&) {
    return 0;
  }
  ensure(!jinja::Json(out.text).dump().empty(), "dump() throws on text that is not UTF-8");
  size_t end = 0;
  for (const jinja::Origin& origin : out.origins) {
    ensure(end <= origin.begin && origin.begin < origin.end && origin.end <= out.text.size(), "origins are in order");
    end = origin.end;
  }
  return 0;
}
