#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "config/run_config.h"

/// Configs and options as text.
namespace trainer {

/// From each key that has a meaning in this config to its value, as one line of YAML.
std::map<std::string, std::string> flatten(const RunConfig& config);

/// Text that `output` and the templates of `data` take as it is.
std::string with_doubled_braces(std::string_view text);

/// A file with those keys, which `load_config` reads back to the same config.
std::string to_yaml(const RunConfig& config);

/// A file with these keys alone. Each value is one line of YAML.
std::string to_yaml(std::map<std::string, std::string> values);

/// Why `current` is another experiment than `recorded`, in lines such as "optimizer.lr was 0.001 and is now 0.01".
/// Layout, logging and run length do not count, nor does a value that `current` leaves for the run to work out.
std::vector<std::string> experiment_differences(const RunConfig& recorded, const RunConfig& current);

/// Help on the options whose key starts with `prefix`. An InputError if there is none.
std::string options_help(std::string_view prefix);

/// The reference tables of docs/configuration.md.
std::string options_markdown();

/// configs/schema.json: a JSON Schema for editors. It judges each key alone, so a part of a config passes.
std::string options_schema();

}  // namespace trainer
