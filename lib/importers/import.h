#pragma once

#include <optional>
#include <string>
#include <vector>

namespace trainer {

struct ImportRequest {
  std::vector<std::string> files;  ///< axolotl's or GPT-NeoX's YAML, DeepSpeed JSON, or run_clm.py's arguments as JSON
  std::vector<std::string> flags;  ///< of run_clm.py
  std::optional<int> ranks;
};

/// The text of a run config. Its comments name every setting of the source: beside the key that it became, as not
/// needed here, or as unsupported. Those that are unsupported, and required keys that are missing, get a warning too.
std::string import_config(const ImportRequest& request);

/// What to tell someone who gave us a key of Transformers, TRL, PEFT or axolotl: our key for it, or why there is none.
/// Empty for a name that the importers do not know.
std::string answer_to(const std::string& foreign_key);

}  // namespace trainer
