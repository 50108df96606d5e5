#include "report/progress.h"

#include <catch2/catch_test_macros.hpp>
#include <vector>

#include "base/sizes.h"

namespace trainer {
namespace {

TEST_CASE("progress speaks first, last and every three seconds, of the steps in between") {
  Progress progress(6);
  std::vector<std::string> lines;
  for (int64_t step = 1; step <= 6; ++step) {
    const StepMetrics metrics{.step = step,
                              .loss = static_cast<double>(step),
                              .tokens = 2000,
                              .seconds = 1,
                              .peak_memory = 3 << 20,
                              .skipped = step == 5};
    if (const auto line = progress.add(metrics)) lines.push_back(*line);
  }
  const std::string speed = "2,000 tokens/s  " + format_bytes(3 << 20);
  CHECK(lines == std::vector{"step 1/6  loss 1.0000  " + speed,
                             "step 4/6  loss 3.0000  " + speed + "  " + format_duration(2) + " left",
                             "step 6/6  loss 6.0000  " + speed + "  1 skipped"});
}

}  // namespace
}  // namespace trainer
