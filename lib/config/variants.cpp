#include "config/variants.h"

#include <set>

#include "config/layers.h"
#include "config/options.h"

namespace trainer {

std::vector<Variant> cross_variants(std::span<const std::string> variations) {
  constexpr size_t most_variants = 1000;
  std::vector<Variant> variants(1);
  std::set<std::string> keys;
  for (const std::string& variation : variations) {
    const std::string key = variation.substr(0, variation.find('='));
    const std::string listed = variation.substr(std::min(key.size() + 1, variation.size()));
    const Yaml values = parse_yaml("[" + listed + "]", "--vary " + key);
    if (values.kind != Yaml::Kind::list || values.items.empty()) {
      throw InputError("--vary {} has no values; write KEY=A,B, such as parallel.sharding=zero2,fsdp", variation);
    }
    const auto is_named = [&](const Option& option) { return option.key == key || section_of(option.key) == key; };
    if (key.empty() || std::ranges::none_of(all_options(), is_named)) {
      throw UnknownKey("--vary: unknown key " + yaml_scalar(key), key);
    }
    if (!keys.insert(key).second) throw InputError("--vary names {} twice; list all its values in one", key);
    if (variants.size() * values.items.size() > most_variants) {
      throw InputError("--vary makes more than {} runs; vary fewer keys or values at a time", most_variants);
    }
    std::vector<Variant> longer;
    for (const Variant& variant : variants) {
      for (const Yaml& value : values.items) longer.emplace_back(variant).push_back(key + "=" + yaml_line(value));
    }
    variants = std::move(longer);
  }
  return variants;
}

}  // namespace trainer
