#pragma once

#include <span>

#include "report/summary.h"

namespace trainer {

/// One HTML page that needs no other file: the runs' figures, their plots overlaid, their samples and their configs.
std::string report_page(std::span<const RunSummary> runs);

/// Whether `path` is taken by something other than such a page.
bool is_foreign_page(const fs::path& path);

}  // namespace trainer
