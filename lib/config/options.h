#pragma once

#include "config/run_config.h"
#include "config/types.h"

namespace trainer {

/// What a change of an option changes.
enum class Affects {
  experiment,  ///< the result: a run cannot be resumed with another value
  run,         ///< only the layout, the logging or the length
};

/// The configs in which an option has a meaning. In others it must keep its default, and is not written.
struct Condition {
  std::string text;  ///< completes "only with ..."; empty for all configs
  bool (*holds)(const RunConfig&) = [](const RunConfig&) { return true; };
};

/// One key of the run config. Parsing, --set, help, config.yaml and the reference page all follow from it.
struct Option {
  std::string key;
  std::string help;
  Affects affects;
  option_types::Type<RunConfig> type;
  Condition condition;
  bool required = false;  ///< wherever the condition holds

  /// The default, as YAML.
  std::string default_text() const;
};

/// Every option, those of a section together.
const std::vector<Option>& all_options();

/// Null if there is no such option.
const Option* find_option(std::string_view key);

/// "train" for "train.steps"; empty for a key at the top level.
std::string_view section_of(std::string_view key);

}  // namespace trainer
