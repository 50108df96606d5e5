#pragma once

#include "config/load.h"
#include "config/variants.h"

/// Where the runs of a sweep go.
namespace trainer {

/// The variant's `output`, and in it a folder such as lr-0.0001_rank-8 for the varied keys that `output` does not name
/// in braces. It depends on no other variant, so a sweep can be given more values.
fs::path sweep_run_folder(const LoadedConfig& loaded, const Variant& variant);

/// The folder for the report: the innermost that holds all of the runs, whose `output` is as above. Two runs with one
/// folder, a folder with another experiment, and one inside another run's are InputErrors. It changes nothing.
fs::path check_sweep_folders(std::span<const RunConfig> runs);

}  // namespace trainer
