#include <algorithm>

#include "base/error.h"
#include "commands.h"
#include "failure.h"

namespace trainer {
namespace {

void add_commands(CLI::App& app) {
  app.require_subcommand(1);
  add_check_command(app);
  add_options_command(app);
}

/// The arguments, starting with a command's name: `train` if they start with one of its flags.
std::vector<std::string> with_command(CLI::App& app, std::vector<std::string> arguments) {
  if (arguments.empty()) throw InputError("nothing to do; `trainer --config FILE` trains, `trainer --help` says more");
  const std::string& first = arguments.front();
  if (first.starts_with('-')) {
    if (app.get_option_no_throw(first) == nullptr) arguments.insert(arguments.begin(), "train");
  } else if (app.get_subcommand_no_throw(first) == nullptr) {
    if (first.ends_with(".yaml") || first.ends_with(".yml")) throw InputError("write --config before {}", first);
    std::vector<std::string> names;
    for (const CLI::App* command : app.get_subcommands({})) names.push_back(command->get_name());
    throw InputError("there is no command \"{}\"; did you mean {}? See trainer --help", first, nearest(first, names));
  }
  return arguments;
}

void run(std::vector<std::string> arguments) {
  CLI::App app("Fine-tunes large language models. Without a command, it trains.", "trainer");
  app.set_version_flag("--version", TRAINER_VERSION);
  add_commands(app);
  arguments = with_command(app, std::move(arguments));
  const std::string command = arguments.front();
  std::ranges::reverse(arguments);  // CLI11 takes them from the back
  try {
    app.parse(arguments);
  } catch (const CLI::Success& request) {
    app.exit(request);
  } catch (const CLI::ParseError& error) {
    throw InputError("{}; see trainer {} --help", error.what(), command);
  }
}

}  // namespace
}  // namespace trainer

int main(int argc, char** argv) {
  try {
    trainer::run({argv + 1, argv + argc});
    return trainer::exit_status::done;
  } catch (const trainer::Exit& exit) {
    return exit.status;
  } catch (const std::exception& error) {
    return trainer::report_failure(error);
  }
}
