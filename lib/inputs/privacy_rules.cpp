#include "inputs/privacy_rules.h"

#include "base/error.h"
#include "base/sizes.h"
#include "inputs/inputs.h"

namespace trainer {

void check_privacy(const RunConfig& config) {
  if (!config.privacy) return;
  if (config.train.precision == Precision::fp8) {
    throw SettingError("train.precision",
                       "is fp8, whose scales would let one record change the others' gradients, which privacy "
                       "forbids; use bf16");
  }
  refuse_private_settings(config.data);
  if (lies_in(expand_home(config.data.cache), config.output)) {
    throw SettingError("data.cache", "is {}, which would put the private records in the output folder; name another",
                       config.data.cache);
  }
}

void check_private_types(const RunConfig& config) {
  if (!config.privacy) return;
  if (config.parallel.reduce_dtype != Precision::fp32) {
    throw SettingError("parallel.reduce_dtype",
                       "rounds the sum of the clipped gradients, so one record could move it by more than "
                       "privacy.clip_norm; use fp32");
  }
  if (config.train.precision == Precision::fp16 && config.privacy->method == Clipping::defer) {
    throw SettingError("privacy.method", "is defer, whose scaled operands underflow in fp16; use keep, or auto");
  }
}

void check_records(const RunConfig& config, const DataSets& data) {
  if (!config.privacy) return;
  const int64_t records = data.train->size();
  if (records < 2) {
    throw SettingError("data.train", "has one record, and privacy needs a crowd; give each record a row of its own");
  }
  if (const double delta = config.privacy->delta; delta * static_cast<double>(records) >= 1 - 1e-12) {
    throw SettingError("privacy.delta",
                       "is {}, at which a run could publish one of the {} records outright; use {:.0e} or less", delta,
                       format_count(records), 0.1 / static_cast<double>(records));
  }
  if (config.train.batch_size > records) {
    throw SettingError("train.batch_size", "is {}, but a private run has only {} records to draw; use that or less",
                       *config.train.batch_size, records);
  }
}

}  // namespace trainer
