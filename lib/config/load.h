#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/files.h"
#include "config/run_config.h"

namespace trainer {

/// A checked config, and where each of its settings came from.
struct LoadedConfig {
  RunConfig config;
  fs::path file;
  std::vector<std::string> overrides;
  std::map<std::string, std::string> origins;  ///< from each key or section that was set to "FILE:LINE" or "--set"

  /// The same message after the origin of the error's key, or after `file` if that key kept its default.
  InputError located(const SettingError& error) const;
};

/// Reads `file` and the files it extends, applies each "KEY=VALUE", fills in `output` and checks all that can be
/// checked without the model, the data and the ranks. Whatever is wrong is an InputError with its file and line.
LoadedConfig load_config(const fs::path& file, std::span<const std::string> overrides = {});

/// Reads back what `to_yaml` wrote, in any release. Text without data.version has version 1.
RunConfig parse_config(const std::string& text, const std::string& origin);

}  // namespace trainer
