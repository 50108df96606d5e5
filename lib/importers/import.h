#pragma once

#include <optional>
#include <string>
#include <vector>

namespace trainer {

struct ImportRequest {
  std::vector<std::string> files;  ///< DeepSpeed JSON, GPT-NeoX YAML, or run_clm.py's arguments as JSON
  std::vector<std::string> flags;  ///< of run_clm.py
  std::optional<int> ranks;
};

/// The text of a run config. Its comments name every setting of the source: beside the key that it became, as not
/// needed here, or as unsupported. Those that are unsupported, and required keys that are missing, get a warning too.
std::string import_config(const ImportRequest& request);

}  // namespace trainer
