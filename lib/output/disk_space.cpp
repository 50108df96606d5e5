#include "output/disk_space.h"

#include <sys/stat.h>

#include "base/log.h"
#include "checkpoint/history.h"
#include "run/batches.h"

namespace trainer {
namespace {

/// The most checkpoints that the disk holds at once, in the run and while the result is written.
struct Crowd {
  int64_t training = 0;
  int64_t exporting = 0;
  bool planned = true;  ///< otherwise the run saves only if a signal stops it
};

Crowd crowd_of(const Run& run, Range steps, int64_t present) {
  const RunConfig& config = run.config;
  const bool validates = run.data.validation.has_value();
  const CheckpointConfig& checkpoint = config.checkpoint;
  const int64_t best = validates && (config.train.eval_every || present > 0) ? 1 : 0;
  const bool saves_to_evaluate =
      (config.privacy || config.train.result == ResultChoice::best) && config.train.eval_every;
  const bool never = !checkpoint.every && !checkpoint.every_seconds && !saves_to_evaluate;
  const auto multiples = [&](const Interval& every) {
    return count_intervals(run, every, {steps.begin, steps.end - 1});
  };
  int64_t saves = steps.size();
  if (never) saves = 1;  // if it is told to stop
  if (checkpoint.every) {
    const bool evaluates = saves_to_evaluate || (validates && config.train.eval_every);
    saves = 1 + multiples(*checkpoint.every) + (evaluates ? multiples(*config.train.eval_every) : 0);
  }
  saves = std::min(saves, steps.size());
  // Nothing is pruned until one more is whole.
  const int64_t most = std::max(present, checkpoint.kept_while_running() + best) + 1;
  return {std::min(present + saves, most), std::min(present + (never ? 0 : saves), checkpoint.keep.value_or(1) + best),
          !never || config.train.time_limit};
}

/// What this host's ranks have yet to claim, for offloading, of the file system of `output`.
int64_t offloaded_beside(const Run& run, const Worker& worker, const fs::path& output) {
  if (run.forecast.disk == 0 || worker.engine) return 0;
  fs::path folder = fs::absolute(expand_home(*run.config.memory.offload_path));
  struct stat offload{};
  struct stat own{};
  while (::stat(folder.c_str(), &offload) != 0) folder = folder.parent_path();
  ::stat(output.c_str(), &own);
  return offload.st_dev == own.st_dev ? run.forecast.disk * worker.on_host.size() : 0;
}

}  // namespace

void check_disk_space(const Run& run, const Worker& worker, const RunFolder& folder, Range steps) {
  folder.on_leader([&] {
    const RunConfig& config = run.config;
    const DType state = config.optimizer.state == StateType::bf16 ? DType::bf16 : DType::fp32;
    int64_t each = 0;
    int64_t result = 0;
    for (const ParamSpec& spec : run.parameters) {
      if (spec.trained) each += spec.size() * size_of(state) * (1 + moments_of(config.optimizer));
      if (spec.trained || !config.lora) result += spec.size() * size_of(config.lora ? DType::fp32 : run.recipe.type);
    }
    const int64_t present = std::ssize(read_history(folder.checkpoints()));
    const Crowd crowd = crowd_of(run, steps, present);
    const int64_t offloaded = offloaded_beside(run, worker, folder.path());
    const int64_t to_finish = offloaded + std::max<int64_t>((crowd.exporting - present) * each + result, 0);
    const int64_t to_save = offloaded + (crowd.training - present) * each;
    const fs::space_info disk = fs::space(fs::exists(folder.checkpoints()) ? folder.checkpoints() : folder.path());
    // Some FUSE file systems report no size at all.
    const auto free = static_cast<int64_t>(disk.available);
    if (disk.capacity == 0 || std::max(to_finish, to_save) <= free) return;
    const std::string path = folder.path();
    if (crowd.planned) {
      throw SettingError(
          "output",
          "is {}, on a disk with {} free, but the run needs {} more: up to {} checkpoints of {} at once, "
          "and {} for the result, beside what it offloads there; free some space, lower checkpoint.keep, "
          "set checkpoint.every: never, or choose another folder",
          path, format_bytes(free), format_bytes(std::max(to_finish, to_save)), format_count(crowd.training),
          format_bytes(each), format_bytes(result));
    }
    if (to_finish > free) {
      throw SettingError(
          "output",
          "is {}, on a disk with {} free, but the run needs {} for the result and what it offloads there; "
          "free some space, or choose another folder",
          path, format_bytes(free), format_bytes(to_finish));
    }
    if (config.memory.offload_path && !worker.engine) return;  // The second call warns.
    log::warning(
        "{} is on a disk with {} free, which holds the result but not a checkpoint of {}. If the run is told "
        "to stop, its steps are lost",
        path, format_bytes(free), format_bytes(each));
  });
}

}  // namespace trainer
