#pragma once

#include <string_view>

#include "base/files.h"
#include "config/sections.h"

namespace trainer {

/// data.format, or else the format that the extension names; any other extension stands for text.
DataFormat format_of(const fs::path& path, const DataConfig& config);

/// Refuses a file that is text only by default, if its name or its `start` tells of another format.
void refuse_disguised(const fs::path& path, std::string_view start, const DataConfig& config);

}  // namespace trainer
