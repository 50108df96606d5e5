#include "config_command.h"

namespace trainer {

CLI::App& add_config_command(CLI::App& app, const std::string& name, const std::string& help,
                             std::function<void(const LoadedConfig&)> action) {
  struct Flags {
    std::string file;
    std::vector<std::string> overrides;
  };
  const auto flags = std::make_shared<Flags>();
  CLI::App& command = *app.add_subcommand(name, help);
  command.add_option("--config", flags->file, "The run config, in YAML")->type_name("FILE")->required();
  command.add_option("--set", flags->overrides, "Overrides a key with a YAML value; `trainer options` lists the keys")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false);
  command.callback([flags, action = std::move(action)] {
    const LoadedConfig loaded = load_config(flags->file, flags->overrides);
    try {
      action(loaded);
    } catch (const SettingError& error) {
      throw loaded.located(error);
    }
  });
  return command;
}

}  // namespace trainer
