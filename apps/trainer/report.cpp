#include "base/log.h"
#include "commands.h"
#include "output/run_files.h"
#include "report/journal.h"
#include "report/page.h"

namespace trainer {
namespace {

struct ReportFlags {
  std::vector<std::string> runs;
  std::string output = page_name;
};

void write_report(const ReportFlags& flags) {
  const fs::path page = expand_home(flags.output);
  if (is_foreign_page(page))
    throw InputError("{} exists and is not a report; name another file with --output", flags.output);
  if (!page.has_filename() || !fs::is_directory(fs::absolute(page).parent_path())) {
    throw InputError("--output is \"{}\", but must name a file in a folder that exists", flags.output);
  }
  std::vector<RunSummary> runs;
  std::ranges::transform(flags.runs, std::back_inserter(runs), read_summary);
  write_atomically(page, report_page(runs));
  log::info("The report is in {}.", page.string());
}

}  // namespace

void add_report_command(CLI::App& app) {
  const auto flags = std::make_shared<ReportFlags>();
  CLI::App& command = *app.add_subcommand("report", "Writes one HTML page of plots for one or several runs");
  command.add_option("runs", flags->runs, "Their output folders")->required()->type_name("RUN");
  command.add_option("-o,--output,--to", flags->output, "The page; it replaces only an earlier report")
      ->type_name("FILE")
      ->capture_default_str();
  command.callback([flags] { write_report(*flags); });
}

}  // namespace trainer
