#include "output/sweep_folders.h"

#include <set>

#include "base/folders.h"
#include "config/layers.h"
#include "config/options.h"
#include "output/run_files.h"
#include "report/journal.h"
#include "report/page.h"
#include "weights/checked_file.h"

namespace trainer {
namespace {

/// A checksum stands for what a short and plain name cannot hold.
std::string as_file_name(std::string value) {
  constexpr size_t longest = 32;
  if (const size_t point = value.find(".0e"); point != std::string::npos && parse_number(value)) value.erase(point, 2);
  std::string name;
  for (const char c : value) {
    const bool is_plain =
        std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '.' || c == '-' || c == '+' || c == '_';
    if (is_plain || (!name.empty() && !name.ends_with('-'))) name += is_plain ? c : '-';
  }
  if (name == value && name.size() <= longest) return name;
  if (name.size() > longest) name.erase(0, name.size() - longest);
  return name + (name.empty() || name.ends_with('-') ? "" : "-") + checksum(value).substr(0, 6);
}

fs::path normal(const fs::path& folder) { return (folder / "").lexically_normal().parent_path(); }

void refuse_other_experiment(const RunConfig& config) {
  const std::optional<EarlierRun> earlier = read_record(config.output);
  if (!earlier) return;
  const auto differences = evident_differences(earlier->record, with_recorded_experiment(config, earlier->record));
  if (differences.empty()) return;
  throw SettingError("output", "gives a run the folder {}, which holds another experiment: {}; choose another output",
                     config.output, list_of(differences, "and"));
}

void refuse_run_folder(fs::path folder) {
  while (folder.has_relative_path() && !is_taken(folder)) folder = folder.parent_path();
  if (!read_record(folder)) return;
  throw SettingError("output",
                     "puts the sweep in {}, which is the folder of a run; choose another, as in --set output={}",
                     folder.string(), fs::canonical(folder).string() + "-sweep");
}

}  // namespace

fs::path sweep_run_folder(const LoadedConfig& loaded, const Variant& variant) {
  const std::string output = merge_layers(loaded.file, loaded.overrides).at("output").value.text;
  const auto key_of = [](const std::string& setting) { return setting.substr(0, setting.find('=')); };
  const auto short_key = [&](const std::string& setting) {
    return key_of(setting).substr(key_of(setting).rfind('.') + 1);
  };
  std::string name;
  Variant sorted = variant;
  std::ranges::sort(sorted);
  for (const std::string& setting : sorted) {
    const std::string key = key_of(setting);
    if (key == "output" || output.find("{" + key + "}") != std::string::npos) continue;
    // An option's own spelling, so that 1e-4 and 0.0001 are one run.
    const Option* option = find_option(key);
    const bool is_spelt = option != nullptr && option->condition.holds(loaded.config);
    const std::string value = is_spelt ? option->type.write(loaded.config) : setting.substr(key.size() + 1);
    const bool is_ambiguous = std::ranges::count(variant, short_key(setting), short_key) > 1;
    name +=
        format_text("{}{}-{}", name.empty() ? "" : "_", is_ambiguous ? key : short_key(setting), as_file_name(value));
  }
  return normal(fs::path(loaded.config.output) / name);
}

fs::path check_sweep_folders(std::span<const RunConfig> runs) {
  std::set<fs::path> taken;
  fs::path common = fs::path(runs.front().output).parent_path();
  for (const RunConfig& run : runs) {
    const fs::path folder = run.output;
    if (!taken.insert(fs::weakly_canonical(fs::absolute(folder))).second) {
      throw InputError("--vary gives two runs the folder {}; list each value once", run.output);
    }
    refuse_other_experiment(run);
    refuse_run_folder(fs::absolute(folder).parent_path());
    while (common.has_relative_path() && std::ranges::mismatch(common, folder.parent_path()).in1 != common.end()) {
      common = common.parent_path();
    }
  }
  if (!common.has_relative_path()) common = ".";
  refuse_run_folder(common);
  if (const fs::path page = common / page_name; is_foreign_page(page)) {
    throw SettingError(
        "output", "puts the sweep's report in {}, which the trainer did not write; move that, or choose another output",
        page.string());
  }
  return common;
}

}  // namespace trainer
