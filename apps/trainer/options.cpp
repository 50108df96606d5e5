#include <iostream>

#include "commands.h"
#include "config/describe.h"

namespace trainer {

void add_options_command(CLI::App& app) {
  CLI::App* command = app.add_subcommand("options", "Describes the keys of a run config");
  CLI::Option* prefix = command->add_option("prefix", "Only the keys that start with this, such as optimizer");
  CLI::Option* markdown = command->add_flag("--markdown", "Prints the reference page's tables")->excludes(prefix);
  CLI::Option* schema = command->add_flag("--json-schema", "Prints a JSON Schema, for editors");
  schema->excludes(prefix, markdown);
  command->callback([=] {
    std::cout << (*markdown ? options_markdown()
                  : *schema ? options_schema()
                            : options_help(prefix->as<std::string>()));
  });
}

}  // namespace trainer
