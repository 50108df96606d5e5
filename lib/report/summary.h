#pragma once

#include <map>
#include <vector>

#include "report/facts.h"
#include "report/metrics.h"

namespace trainer {

/// Any number of points in a bounded number of stretches of equally many. Each keeps its extremes, so no spike is lost.
class Curve {
 public:
  static constexpr size_t most_stretches = 800;

  struct Stretch {
    int64_t first = 0, last = 0;  ///< steps
    int64_t count = 0;
    double mean = 0, low = 0, high = 0;
  };

  void add(int64_t step, double value);

  const std::vector<Stretch>& stretches() const { return stretches_; }
  std::optional<double> latest() const { return latest_; }

 private:
  std::vector<Stretch> stretches_;
  int64_t points_each_ = 1;
  std::optional<double> latest_;
};

/// All that a page shows of one run. Its size does not grow with the number of steps.
struct RunSummary {
  static constexpr size_t most_sampled_steps = 12;

  std::string name;
  std::map<std::string, std::string> config;  ///< from keys to values
  RunFacts facts;

  int64_t step = 0;
  int64_t skipped = 0;
  double tokens = 0, seconds = 0;
  std::array<Curve, measures.size()> curves;
  std::map<std::string, Curve> source_curves;  ///< of the validation loss, by the source's name
  /// By step and number: of the first evaluation, the latest, and some spread between them.
  std::map<int64_t, std::map<int64_t, Sample>> samples;

  void add(const MetricsRow& row);
  const Curve& curve(std::string_view key) const;
};

}  // namespace trainer
