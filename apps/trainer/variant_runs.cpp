#include "variant_runs.h"

#include "base/log.h"
#include "base/terminal.h"
#include "config_command.h"
#include "failure.h"

namespace trainer {

CLI::App& add_variants_command(CLI::App& app, const std::string& name, const std::string& help, VariantFlags& flags,
                               std::function<int(const LoadedConfig&)> action) {
  CLI::App& command = add_config_command(app, name, help, [name, action = std::move(action)](const LoadedConfig& base) {
    if (std::getenv("OMPI_COMM_WORLD_RANK") != nullptr) {
      throw InputError("{} starts mpirun itself, once for each run; start it alone, with --ranks N", name);
    }
    if (const int status = action(base); status != exit_status::done) throw Exit{status};
  });
  command.add_option("--vary", flags.variations, "YAML values to try for a key; several of these are crossed")
      ->type_name("KEY=A,B")
      ->allow_extra_args(false);
  add_launch_flags(command, flags.launch);
  command.add_flag("--json", flags.json, "Prints one JSON object");
  return command;
}

LoadedConfig load_variant(const LoadedConfig& base, const Variant& variant) {
  std::vector<std::string> overrides = base.overrides;
  overrides.insert(overrides.end(), variant.begin(), variant.end());
  return load_config(base.file, overrides);
}

std::string title_of(const std::vector<Variant>& variants, size_t index) {
  const Variant& variant = variants[index];
  return format_text("Run {} of {}{}{}", index + 1, variants.size(), variant.empty() ? "" : ": ",
                     list_of(variant, "and"));
}

Json run_variants(const std::vector<Variant>& variants, const std::function<Json(size_t)>& run) {
  Json runs = Json::array();
  for (size_t i = 0; i < variants.size() && count_status(runs, "stopped") == 0; ++i) {
    log::info("{}", title_of(variants, i));
    Json row{{"settings", Json::object()}};
    for (const std::string& setting : variants[i]) {
      const size_t equals = setting.find('=');
      row["settings"][setting.substr(0, equals)] = setting.substr(equals + 1);
    }
    try {
      row.update(run(i));
    } catch (const InputError& error) {
      row.update(not_run("refused", error.what()));
    } catch (const Error& error) {
      row.update(not_run("failed", error.what()));
    }
    runs.push_back(std::move(row));
  }
  return runs;
}

Json not_run(const char* status, const std::string& reason) { return {{"status", status}, {"reason", reason}}; }

Json failed_job(int status) {
  return not_run(status == exit_status::bad_input ? "refused" : "failed", "its message is on standard error");
}

int64_t count_status(const Json& runs, const char* status) {
  return std::count_if(runs.begin(), runs.end(), [&](const Json& run) { return run["status"] == status; });
}

std::string table_of(const Json& runs, const std::vector<std::string>& titles,
                     const std::function<std::vector<std::string>(const Json&)>& cells_of) {
  std::vector<std::vector<std::string>> rows(1);
  for (const auto& setting : runs[0]["settings"].items()) rows[0].push_back(setting.key());
  const size_t settings = rows[0].size();
  rows[0].insert(rows[0].end(), titles.begin(), titles.end());
  for (const Json& run : runs) {
    std::vector<std::string>& row = rows.emplace_back();
    for (const Json& value : run["settings"]) row.push_back(value.get<std::string>());
    for (const std::string& cell : cells_of(run)) row.push_back(terminal::printable(cell));
  }
  std::vector<size_t> widths(rows[0].size() - 1);
  for (const auto& row : rows) {
    for (size_t i = 0; i < widths.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const auto& row : rows) {
    for (size_t i = 0; i < widths.size(); ++i) {
      const std::string padding(widths[i] - row[i].size(), ' ');
      text += (i < settings ? row[i] + padding : padding + row[i]) + "  ";
    }
    text += row.back() + '\n';
  }
  return text;
}

std::string dumped(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

}  // namespace trainer
