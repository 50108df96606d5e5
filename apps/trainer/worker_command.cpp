#include "worker_command.h"

#include "base/log.h"
#include "config_command.h"
#include "failure.h"
#include "inputs/agreement.h"
#include "run/run.h"

namespace trainer {

CLI::App& add_worker_command(CLI::App& app, const std::string& name, const std::string& help, WorkerAction action) {
  return add_config_command(app, name, help, [action = std::move(action)](const LoadedConfig& loaded) {
    const Job job;
    if (!job.ranks().leads()) log::set_level(log::Level::error);
    Worker worker(job.ranks(), loaded.config.parallel.timeout);
    try {
      agree_on_program(worker.ranks);
      agree_on_config(worker.ranks, loaded.config);
      action(worker, loaded.config);
    } catch (const std::exception& error) {
      // The job ends before the worker is taken down, since that could wait for ranks that will never answer.
      const auto* setting = dynamic_cast<const SettingError*>(&error);
      const int status = setting != nullptr ? report_failure(loaded.located(*setting)) : report_failure(error);
      // Every rank meets bad input, and leaves without MPI's long notice.
      if (status == exit_status::bad_input) std::_Exit(status);
      Job::abort(status);
    }
  });
}

}  // namespace trainer
