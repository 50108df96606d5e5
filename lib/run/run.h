#pragma once

#include <chrono>

#include "comm/watchdog.h"
#include "device/profiler.h"
#include "engine/engine.h"
#include "report/metrics.h"
#include "run/resolve.h"

/// From a config to a running engine: `prepare_run`, then `Worker::start`. Every function is collective.
namespace trainer {

/// One rank of a job: all that a command changes as it runs the model.
struct Worker {
  Worker(const Ranks& job, double timeout) : watchdog(job, timeout) { ranks = job.host_by_host(); }

  void open_hardware(std::optional<DeviceKind> kind);
  /// Refuses a run that fails the self-test of fp8 or does not fit, and benchmarks a GPU's attention kernels for it.
  ResolvedRun admit(ResolvedRun run) const;
  /// Allocates the engine, and loads `weights` into it.
  Engine& start(const ResolvedRun& run, const ParamSource& weights, bool profiles = false);

  Ranks ranks, on_host;
  std::unique_ptr<Device> device;
  Watchdog watchdog;
  Hardware hardware;
  std::optional<Profiler> profiler;
  std::unique_ptr<Engine> engine;
};

/// A resolved run with its inputs. Commands hold it as const.
struct Run : ResolvedRun {
  Ranks ranks;
  ModelInputs model;
  DataSets data;
};

/// Opens the device, the model and the data, and resolves the config. Allocates next to nothing.
Run prepare_run(Worker& worker, RunConfig config, const RunRecord* recorded, Splits splits);

/// Whether this rank has had a signal to stop, or train.time_limit has passed since the job `began`. Not collective.
bool wants_to_stop(const TrainConfig& train, std::chrono::steady_clock::time_point began);

struct Evaluation {
  double loss = 0;
  int64_t targets = 0;
  int64_t terms = 0;  ///< that the loss is the mean of: those targets, or preference pairs
  PairMetrics pairs;
  SourceLosses by_source;
};
/// The means over a step's pairs. Empty if it has none.
PairMetrics pair_metrics(const StepResult& result);
/// The exact mean over all of the data.
Evaluation evaluate(Engine& engine, const Dataset& data);

}  // namespace trainer
