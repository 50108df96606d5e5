#include "config/types.h"

#include <cmath>

#include "base/sizes.h"

namespace trainer::option_types {
namespace {

/// YAML 1.1 reads 2e-5 and 1e3 as text.
constexpr const char* numeral_schema = R"({"type": "string", "pattern": "^[+]?[0-9.][0-9._]*([eE][-+]?[0-9]+)?$"})";

std::string numbers_schema(std::string_view type, std::string_view limits) {
  return format_text(R"({{"type": "{}", {}}}, {})", type, limits, numeral_schema);
}

std::string pattern_schema(std::string_view pattern) {
  return format_text(R"({{"type": "string", "pattern": "^({})$"}})", pattern);
}

std::string any_case_schema(const std::vector<std::string>& words) {
  std::string pattern;
  for (const std::string& word : words) {
    if (!pattern.empty()) pattern += '|';
    for (const char c : word) {
      pattern += std::islower(c) ? format_text("[{}{:c}]", c, std::toupper(c)) : std::string(1, c);
    }
  }
  return pattern_schema(pattern);
}

Type<double> number(std::string expects, std::string schema, bool (*allowed)(double)) {
  const auto parse = [allowed](std::string_view text) {
    const auto value = parse_number(text);
    return value && allowed(*value) ? std::optional(*value + 0.0) : std::nullopt;  // the sum turns -0 into 0
  };
  return scalar<double>(std::move(expects), std::move(schema), parse, spell_number);
}

}  // namespace

std::string words_schema(const std::vector<std::string>& words) {
  std::string offered;
  for (const std::string& word : words) offered += format_text("{}\"{}\"", offered.empty() ? "" : ", ", word);
  return format_text(R"({{"enum": [{}]}}, {})", offered, any_case_schema(words));
}

Type<bool> boolean() {
  auto type =
      choice<bool>({{"true", true}, {"false", false}, {"yes", true}, {"no", false}, {"on", true}, {"off", false}});
  type.expects = "true or false";
  type.schema = R"({"type": "boolean"}, )" + any_case_schema({"true", "false", "yes", "no", "on", "off"});
  return type;
}

Type<int64_t> whole(int64_t least, int64_t most) {
  const auto parse = [=](std::string_view text) -> std::optional<int64_t> {
    const auto value = parse_whole(text);
    if (!value || std::cmp_less(*value, least) || std::cmp_greater(*value, most)) return std::nullopt;
    return static_cast<int64_t>(*value);
  };
  return scalar<int64_t>(format_text("a whole number from {} to {}", least, format_count(most)),
                         numbers_schema("integer", format_text(R"("minimum": {}, "maximum": {})", least, most)), parse,
                         [](int64_t value) { return std::to_string(value); });
}

Type<uint64_t> seed() {
  return scalar<uint64_t>("a whole number from 0 to below 2^64",
                          numbers_schema("integer", R"("minimum": 0, "exclusiveMaximum": 18446744073709551616)"),
                          parse_whole, [](uint64_t value) { return std::to_string(value); });
}

Type<double> non_negative() {
  return number("a number from 0 up", numbers_schema("number", R"("minimum": 0)"), [](double x) { return x >= 0; });
}

Type<double> positive() {
  return number("a number above 0", numbers_schema("number", R"("exclusiveMinimum": 0)"),
                [](double x) { return x > 0; });
}

Type<double> fraction() {
  return number("a number from 0 to below 1", numbers_schema("number", R"("minimum": 0, "exclusiveMaximum": 1)"),
                [](double x) { return x >= 0 && x < 1; });
}

Type<std::array<double, 2>> two_fractions() {
  using Pair = std::array<double, 2>;
  const auto read = [](const Yaml& value, Pair& pair) {
    return value.kind == Yaml::Kind::list && value.items.size() == 2 && fraction().read(value.items[0], pair[0]) &&
           fraction().read(value.items[1], pair[1]);
  };
  return {"a list of two numbers from 0 to below 1",
          format_text(R"({{"type": "array", "minItems": 2, "maxItems": 2, "items": {{"anyOf": [{}]}}}})",
                      fraction().schema),
          read, [](const Pair& pair) { return format_text("[{}, {}]", spell_number(pair[0]), spell_number(pair[1])); }};
}

Type<double> steps_or_fraction() {
  return number("a whole number of steps or a fraction below 1",
                R"({"type": "integer", "minimum": 0, "maximum": 1e12}, )" + fraction().schema,
                [](double x) { return x >= 0 && x <= 1e12 && (x < 1 || x == std::floor(x)); });
}

Type<double> duration() {
  return scalar<double>("a duration with units, such as 90s or 3h50m",
                        pattern_schema("([0-9._eE+-]+ *([dDhHmMsS]|[mM][iI][nN]) *)+"), parse_duration, spell_duration);
}

Type<int64_t> bytes() {
  const std::string with_unit = pattern_schema("[0-9._eE+]+ *([kKmMgGtT]([iI]?[bB])?|[bB]) *");
  return scalar<int64_t>("a size with a unit, such as 38GiB",
                         with_unit + ", " + numbers_schema("number", R"("minimum": 1048576)"), parse_bytes,
                         spell_bytes);
}

Type<std::string> any_text() {
  const auto parse = [](const std::string& text) {
    return text.find('\0') == std::string::npos ? std::optional(text) : std::nullopt;
  };
  return scalar<std::string>("text", R"({"type": ["string", "number", "boolean"]})", parse, yaml_scalar);
}

Type<std::string> text() {
  return {"text", R"({"type": ["string", "number", "boolean"], "minLength": 1})",
          [](const Yaml& value, std::string& field) { return any_text().read(value, field) && !field.empty(); },
          [](const std::string& field) { return field.empty() ? "null" : yaml_scalar(field); }};
}

Type<std::string> word(const std::vector<std::string>& words) {
  std::vector<std::pair<std::string, std::string>> choices;
  choices.reserve(words.size());
  for (const std::string& each : words) choices.emplace_back(each, each);
  return choice(choices);
}

Type<std::vector<std::string>> texts() {
  const auto read = [item = text()](const Yaml& value, std::vector<std::string>& field) {
    field.clear();
    const auto add = [&](const Yaml& each) { return item.read(each, field.emplace_back()); };
    return value.kind == Yaml::Kind::list ? std::ranges::all_of(value.items, add) : add(value);
  };
  const auto write = [](const std::vector<std::string>& field) {
    std::string items;
    for (const std::string& item : field) items += (items.empty() ? "" : ", ") + yaml_scalar(item);
    return "[" + items + "]";
  };
  return {"text or a list of texts", format_text(R"({0}, {{"type": "array", "items": {0}}})", text().schema), read,
          write, Absence::allowed};
}

Type<std::vector<int64_t>> token_ids() {
  const Type<int64_t> id = whole(0, std::numeric_limits<int32_t>::max());
  const auto read = [id](const Yaml& value, std::vector<int64_t>& field) {
    field.clear();
    const auto add = [&](const Yaml& each) { return id.read(each, field.emplace_back()); };
    return value.kind == Yaml::Kind::list && std::ranges::all_of(value.items, add);
  };
  const auto write = [](const std::vector<int64_t>& field) {
    std::string items;
    for (const int64_t item : field) items += (items.empty() ? "" : ", ") + std::to_string(item);
    return "[" + items + "]";
  };
  return {"a list of token ids", format_text(R"({{"type": "array", "items": {{"anyOf": [{}]}}}})", id.schema), read,
          write};
}

Type<UnitSize> unit_size() {
  using Kind = UnitSize::Kind;
  const auto parse = [](std::string_view text) -> std::optional<UnitSize> {
    if (lower_case(text) == "sublayer") return UnitSize{Kind::sublayer};
    if (lower_case(text) == "block") return UnitSize{Kind::block};
    const auto count = parse_count(text);
    return count ? std::optional(UnitSize{Kind::parameters, *count}) : std::nullopt;
  };
  const auto write = [](const UnitSize& unit) -> std::string {
    if (unit.kind == Kind::parameters) return std::to_string(unit.parameters);
    return unit.kind == Kind::sublayer ? "sublayer" : "block";
  };
  return scalar<UnitSize>("sublayer, block, or a number of parameters such as 500M",
                          words_schema({"sublayer", "block"}) + ", " + pattern_schema("[0-9._eE+]+ *[kKmMbBgG] *") +
                              ", " + numbers_schema("number", R"("minimum": 1)"),
                          parse, write);
}

Type<Interval> interval() {
  const auto parse = [](std::string_view text) -> std::optional<Interval> {
    if (const auto steps = parse_whole(text); steps && *steps > 0 && std::in_range<int64_t>(*steps)) {
      return Interval{.steps = static_cast<int64_t>(*steps)};
    }
    std::string count = lower_case(text);
    if (count == "epoch") return Interval{.epochs = 1};
    if (!count.ends_with("epoch") && !count.ends_with("epochs")) return {};
    count.resize(count.rfind("epoch"));
    const auto epochs = parse_number(count.substr(0, count.find_last_not_of(' ') + 1));
    return epochs > 0 ? std::optional(Interval{.epochs = *epochs}) : std::nullopt;
  };
  const auto write = [](const Interval& every) -> std::string {
    if (every.steps > 0) return std::to_string(every.steps);
    return every.epochs == 1 ? "epoch" : spell_number(every.epochs) + " epochs";
  };
  return scalar<Interval>("a number of steps, epoch, or epochs as in 0.25 epochs",
                          numbers_schema("integer", R"("minimum": 1)") + ", " + words_schema({"epoch"}) + ", " +
                              pattern_schema("[0-9._eE+-]+ *[eE][pP][oO][cC][hH][sS]?"),
                          parse, write);
}

Type<CheckpointConfig> checkpoint_interval() {
  const auto read = [](const Yaml& value, CheckpointConfig& checkpoint) {
    checkpoint.every_seconds = parse_duration(value.text);
    if (Interval every; interval().read(value, every)) checkpoint.every = every;
    return checkpoint.every || checkpoint.every_seconds || lower_case(value.text) == "never";
  };
  const auto write = [](const CheckpointConfig& checkpoint) -> std::string {
    if (checkpoint.every) return interval().write(*checkpoint.every);
    return checkpoint.every_seconds ? spell_duration(*checkpoint.every_seconds) : "never";
  };
  return {"a number of steps, epoch, epochs as in 0.25 epochs, a duration such as 30m, or never",
          interval().schema + ", " + duration().schema + ", " + words_schema({"never"}), read, write};
}

}  // namespace trainer::option_types
