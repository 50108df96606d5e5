#pragma once

#include <nlohmann/json.hpp>

#include "config/variants.h"
#include "launch/launch.h"

/// What `compare` and `sweep` share: a job for each combination of --vary, and a table of what became of them.
namespace trainer {

using Json = nlohmann::ordered_json;

struct VariantFlags {
  std::vector<std::string> variations;
  LaunchFlags launch;
  bool json = false;
};

/// Adds a command with --config, --set, --vary, --ranks, --hostfile and --json, which exits with the status that
/// `action` returns. `flags` outlives it.
CLI::App& add_variants_command(CLI::App& app, const std::string& name, const std::string& help, VariantFlags& flags,
                               std::function<int(const LoadedConfig&)> action);

/// The config with the variant's settings after its own overrides.
LoadedConfig load_variant(const LoadedConfig& base, const Variant& variant);

/// "Run 2 of 3: optimizer.lr=1e-4"
std::string title_of(const std::vector<Variant>& variants, size_t index);

/// Calls `run` with each variant's index, and returns a row for each: its `settings`, and what `run` returned. An error
/// gives that row a `status` and a `reason`, and the others go on. A row with the status "stopped" is the last.
Json run_variants(const std::vector<Variant>& variants, const std::function<Json(size_t)>& run);

Json not_run(const char* status, const std::string& reason);
/// For a job that exited with a status other than `done` and `stopped_early`.
Json failed_job(int status);
int64_t count_status(const Json& runs, const char* status);

/// A column for each varied key, then those of `titles`, which `cells_of` fills. The last may be of any width.
std::string table_of(const Json& runs, const std::vector<std::string>& titles,
                     const std::function<std::vector<std::string>(const Json&)>& cells_of);

/// On one line.
std::string dumped(const Json& json);

}  // namespace trainer
