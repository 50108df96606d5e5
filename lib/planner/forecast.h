#pragma once

#include "engine/dry_run.h"
#include "planner/hardware.h"

namespace trainer {

/// The rank that needs the most of its device, the most host memory and disk that any needs, and the job's speed.
struct Forecast {
  int64_t weights = 0;
  int64_t gradients = 0;
  int64_t optimizer = 0;
  int64_t activations = 0;
  int64_t buffers = 0;  ///< gathered weights, whole gradients, state that is being updated, tables
  int64_t runtime = 0;  ///< an allowance for the program, its libraries and their temporaries

  int64_t host_memory = 0;  ///< offloaded, beside the above
  int64_t disk = 0;
  int64_t sent_bytes = 0;       ///< a step, to other ranks
  int64_t offloaded_bytes = 0;  ///< a step, in and out
  double seconds = 0;           ///< a step
  double idle_share = 0;        ///< of a pipeline

  int64_t peak() const { return weights + gradients + optimizer + activations + buffers + runtime; }
};

enum class Detail {
  exact,
  sampled,  ///< from the step's first few waves, for a search
};

Forecast forecast(const Recipe& recipe, const Layout& layout, const Hardware& hardware, Detail detail = Detail::exact);

}  // namespace trainer
