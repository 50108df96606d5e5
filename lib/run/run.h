#pragma once

#include "comm/watchdog.h"
#include "device/profiler.h"
#include "engine/engine.h"
#include "inputs/inputs.h"
#include "planner/forecast.h"
#include "planner/recipe.h"

namespace trainer {

/// Reports an error and ends the job. It does not return.
using Fatal = std::function<void(const std::exception&)>;

/// Copies the settings that decide only speed, memory and rounding.
void copy_layout(RunConfig& to, const RunConfig& from);

/// One rank's part in a command that runs the model: its device, inputs and engine. Every step is collective.
class Session {
 public:
  Session(RunConfig config, const Ranks& ranks);

  /// Opens the device, the model and the data, and fills in what the config leaves open. Allocates next to nothing.
  void prepare(Splits splits);
  /// The first and the last part of `prepare`, for a caller that opens `model` itself and needs no data.
  void open_hardware();
  void settle(bool trains);
  /// Allocates the engine, and loads `weights` into it.
  void start(const ParamSource& weights);

  struct Evaluation {
    double loss = 0;
    int64_t targets = 0;
  };
  /// The exact mean over all of the data's targets.
  Evaluation evaluate(const Dataset& data);

  std::span<const ParamSpec> parameters() const { return whole_.parameters; }

  RunConfig config;
  Ranks ranks, on_host;
  std::unique_ptr<Device> device;
  Watchdog watchdog;
  Hardware hardware;
  ModelInputs model;
  DataSets data;
  Recipe recipe;
  Layout layout;
  Forecast forecast;
  bool profiles = false;  ///< whether `start` makes the profiler
  std::optional<Profiler> profiler;
  std::unique_ptr<Engine> engine;

 private:
  Decoder whole_;  ///< as one tensor rank would hold it
};

/// Joins the job, and runs `work`. An error goes to `fatal` before the session is taken down, since that could wait
/// for ranks that will never answer.
void with_session(const RunConfig& config, const Fatal& fatal, const std::function<void(Session&)>& work);

}  // namespace trainer
