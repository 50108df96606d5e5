// Renders templates for the Python tests. Reads {"templates": [...], "variables": [...], "now": seconds}, and prints
// for each template and each set of variables {"text", "generated"} or {"error"}.
#include <iostream>
#include <nlohmann/json.hpp>
#include "jinja/template.h"

int main() {
  using namespace trainer::jinja;
  const Json request = Json::parse(std::cin);
  for (const Json& source : request["templates"]) {
    std::optional<Template> parsed;
    for (const Json& given : request["variables"]) {
      Json answer;
      try {
        if (!parsed) parsed.emplace(source.get<std::string>(), "template");
        std::vector<Variable> variables;
        for (const auto& [name, value] : given.get_ref<const Json::object_t&>()) variables.push_back({name, &value});
        Rendering out;
        parsed->render(variables, request["now"].get<int64_t>(), out);
        answer = {{"text", out.text}, {"generated", Json::array()}};
        for (const Span& span : out.generated) answer["generated"].push_back({span.begin, span.end});
      } catch (const Refusal& refusal) {
        answer = {{"refusal", refusal.what()}};
      } catch (const trainer::InputError& error) {
        answer = {{"error", error.what()}};
      }
      std::cout << answer << '\n';
    }
  }
}
