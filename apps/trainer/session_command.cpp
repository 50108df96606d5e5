#include "session_command.h"

#include "config_command.h"
#include "failure.h"
#include "run/run.h"

namespace trainer {

CLI::App& add_session_command(CLI::App& app, const std::string& name, const std::string& help,
                              std::function<void(Session&)> action) {
  return add_config_command(app, name, help, [action = std::move(action)](const LoadedConfig& loaded) {
    const Fatal fatal = [&](const std::exception& error) {
      const auto* setting = dynamic_cast<const SettingError*>(&error);
      const int status = setting != nullptr ? report_failure(loaded.located(*setting)) : report_failure(error);
      // Every rank meets bad input, and leaves without MPI's long notice.
      if (status == exit_status::bad_input) std::_Exit(status);
      Job::abort(status);
    };
    with_session(loaded.config, fatal, action);
  });
}

}  // namespace trainer
