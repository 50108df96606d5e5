#pragma once

#include <string>
#include <vector>

#include "base/epsilon.h"
#include "privacy/loss_distribution.h"

namespace trainer {

/// What a private run has spent on all that it has released, and so its guarantee. docs/privacy.md has the format.
struct Ledger {
  /// Of another run.
  struct Cost {
    double epsilon = 0;
    double delta = 0;
  };

  std::string unit;  ///< what a record is: "one row of data.train"
  int64_t records = 0;
  int64_t batch_size = 0;
  double noise_multiplier = 0;
  double clip_norm = 0;
  double delta = 0;
  int64_t steps = 0;  ///< more than the weights have taken, if a run went back behind a release
  double epsilon = 0;
  std::vector<Cost> earlier_runs;  ///< that --restart moved out of the same folder

  Mechanism mechanism() const {
    return {static_cast<double>(batch_size) / static_cast<double>(records), noise_multiplier};
  }
  /// With the earlier runs, by basic composition.
  Cost total() const;

  std::string to_json() const;
  /// Anything but a whole ledger of a known format is an InputError that names `origin`.
  static Ledger from_json(const std::string& text, const std::string& origin);

  /// The guarantee and its assumptions, as a paragraph of Markdown.
  std::string statement() const;
};

}  // namespace trainer
