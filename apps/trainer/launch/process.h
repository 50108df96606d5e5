#pragma once

#include <string>
#include <vector>

namespace trainer {

/// The GPUs that NVIDIA's driver shows to this process; 0 without a driver.
int count_gpus();

/// Runs mpirun, with no shell, and returns the status that this program should exit with. SIGTERM, SIGINT and SIGUSR1
/// reach the ranks as SIGUSR1, which asks them to save and stop; SIGINT after that ends them at once, as does the death
/// of this process. Those signals stay blocked afterwards. An mpirun that outlives its job, because a host is out of
/// reach, is ended. The ranks are told how wide this process's terminal is. `was_told_to_stop` is set once such a
/// signal comes, which the job may outrun.
int run_mpirun(std::vector<std::string> command, bool* was_told_to_stop = nullptr);

}  // namespace trainer
