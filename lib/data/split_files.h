#pragma once

#include <string_view>
#include <vector>

#include "data/dataset.h"

namespace trainer {

struct SourceFiles {
  DataSource source;
  DataConfig config;  ///< how its rows are read
  std::vector<fs::path> files;
};

struct SplitFiles {
  std::vector<SourceFiles> train;  ///< for a request that needs none, those that can be found without the network
  std::vector<SourceFiles> validation;
  bool are_shared = false;  ///< some file is in both, as the user asked
};

/// The files of data.train and data.validation. A glob leaves out what is there already, or belongs to the other side.
/// Files that would break a private run's guarantee are a SettingError, and so is a glob that reaches into the output.
SplitFiles find_split_files(const DataConfig& config, const DataRequest& request);

/// `fault` follows the name of data.validation.
[[noreturn]] void refuse_private_validation(std::string_view fault);

}  // namespace trainer
