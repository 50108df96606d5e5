#include "worker_command.h"

#include "base/log.h"
#include "config_command.h"
#include "failure.h"
#include "inputs/agreement.h"
#include "run/run.h"

namespace trainer {

void run_on_worker(double timeout, const std::function<void(Worker&)>& work) {
  const Job job;
  if (!job.ranks().leads()) log::set_level(log::Level::error);
  Worker worker(job.ranks(), timeout);
  try {
    agree_on_program(worker.ranks);
    work(worker);
  } catch (const std::exception& error) {
    // The job ends before the worker is taken down, since that could wait for ranks that will never answer.
    const int status = report_failure(error);
    // Every rank meets bad input, and leaves without MPI's long notice.
    if (status == exit_status::bad_input) std::_Exit(status);
    Job::abort(status);
  }
}

CLI::App& add_worker_command(CLI::App& app, const std::string& name, const std::string& help, WorkerAction action) {
  return add_config_command(app, name, help, [action = std::move(action)](const LoadedConfig& loaded) {
    run_on_worker(loaded.config.parallel.timeout, [&](Worker& worker) {
      try {
        agree_on_config(worker.ranks, loaded.config);
        action(worker, loaded.config);
      } catch (const SettingError& error) {
        throw loaded.located(error);
      }
    });
  });
}

}  // namespace trainer
