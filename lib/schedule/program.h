#pragma once

#include <string>
#include <vector>

#include "state/units.h"

namespace trainer {

enum class Action {
  // On a layer and a micro-batch.
  forward,
  backward,         ///< the input's gradient; the head's also computes the loss
  weight_gradient,  ///< flushes what `backward` gave to the sink
  example_norms,    ///< with privacy, before that: the layer's part of each record's norm
  send_value,       ///< the layer's input, to the next stage
  receive_value,
  send_gradient,  ///< the gradient of the layer's input, to the stage before
  receive_gradient,
  stow_input,  ///< starts offloading the layer's input
  drop_input,  ///< waits for that, and frees its buffer
  restore_input,
  finish_send,  ///< waits for the oldest unfinished send, and frees its buffer

  // On a unit: see Store.
  fetch,
  release,
  reduce,
  reduce_last,
  tie,
  retire,
  load,
  update,
  unload,

  // On the whole step.
  sum_loss,
  clip,
  clip_records,  ///< joins the stages' parts of each record's norm
};

struct Instruction {
  Action action;
  int subject = 0;  ///< a layer or a unit
  int micro_batch = 0;

  bool operator==(const Instruction&) const = default;
};

/// What one rank does in a step, in order.
using Program = std::vector<Instruction>;

/// As much of a model as scheduling needs.
struct StageMap {
  struct UnitTraits {
    bool trains = true;
    bool reduces_each_wave = false;  ///< its whole gradient lives no longer than a wave
    bool updates_late = false;       ///< beside the next step's forward pass, which hides its state's journey
  };

  std::vector<Range> stages;               ///< of layers
  std::vector<std::vector<int>> units_of;  ///< per layer
  std::vector<UnitTraits> units;
  std::vector<bool> offloads_input;   ///< per layer
  std::vector<bool> flushes_at_once;  ///< per layer; see Layer
  int first_trained = 0;              ///< layer

  bool never_defers(int64_t layer) const {
    return layer == head() || (layer < std::ssize(flushes_at_once) && flushes_at_once[layer]);
  }
  int head() const { return static_cast<int>(units_of.size()) - 1; }
};

StageMap stage_map_of(const Decoder& decoder, std::span<const Unit> units, std::span<const Range> stages);

/// Cuts the layers between blocks so that the costliest stage is as cheap as can be.
std::vector<Range> balance_stages(const Decoder& decoder, int stages, double attention_flops_per_block);

struct ScheduleOptions {
  enum class Goal {
    train,
    evaluate,
    drain,       ///< the late updates alone
    accumulate,  ///< a round of a private step that is not its last: no update
  };
  Goal goal = Goal::train;
  int micro_batches = 1;
  /// Micro-batches that pass a layer before the next layer is fetched. A sharded unit moves once a wave.
  int wave = 1;
  PipelineSchedule schedule = PipelineSchedule::zero_bubble;
  /// With privacy, no weight gradient is settled until all micro-batches have been measured.
  bool clips_records = false;

  static bool trains(Goal goal) { return goal == Goal::train || goal == Goal::accumulate; }
};

/// A pure function, so every rank can know every other's program.
Program make_program(const StageMap& stage_map, const ScheduleOptions& schedule_options, int stage);

/// One instruction a line.
std::string to_text(const Program& program);

}  // namespace trainer
