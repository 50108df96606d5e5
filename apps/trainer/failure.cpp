#include "failure.h"

#include <cstdlib>
#include <thread>

#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"

namespace trainer {
namespace {

/// Time for rank 0 to print and exit, and for the launcher to notice and end the job.
constexpr std::chrono::seconds patience{5};

std::string_view launcher_rank() {
  for (const char* name : {"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID"}) {
    if (const char* rank = std::getenv(name)) return rank;
  }
  return "0";
}

}  // namespace

int report_failure(const std::exception& error) {
  const bool bad_input = dynamic_cast<const InputError*>(&error) != nullptr;
  if (const std::string_view rank = launcher_rank(); rank == "0") {
    log::write(log::Level::error, error.what());
  } else {
    if (bad_input) std::this_thread::sleep_for(patience);
    log::write(log::Level::error, format_text("rank {} on {}: {}", rank, machine::host_name(), error.what()));
  }
  return bad_input ? exit_status::bad_input : exit_status::failed;
}

}  // namespace trainer
