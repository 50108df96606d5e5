#include "importers/import.h"

#include <iostream>

#include "commands.h"
#include "launch/plan.h"

namespace trainer {

void add_import_command(CLI::App& app) {
  const auto request = std::make_shared<ImportRequest>();
  CLI::App* command =
      app.add_subcommand("import", "Prints a run config from that of axolotl, DeepSpeed, GPT-NeoX or run_clm.py");
  command->add_option("files", request->files, "They are merged; a later one wins")->type_name("FILE");
  command->add_option("--ranks", request->ranks, "The GPUs of the original run, which decide its batch size")
      ->check(CLI::Range(1, most_ranks));
  command->prefix_command(CLI::PrefixCommandMode::SeparatorOnly)->footer("run_clm.py's flags come last, after --");
  command->callback([request, command] {
    request->flags = command->remaining();
    if (!request->flags.empty()) request->flags.erase(request->flags.begin());  // the separator
    std::cout << import_config(*request);
  });
}

}  // namespace trainer
