#include "report/progress.h"

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <vector>

#include "base/sizes.h"

namespace trainer {
namespace {

TEST_CASE("progress speaks first, last and every three seconds, of the steps in between") {
  Progress progress({.steps = 6});
  std::vector<std::string> lines;
  for (int64_t step = 1; step <= 6; ++step) {
    const StepMetrics metrics{.step = step,
                              .loss = static_cast<double>(step),
                              .tokens = 2000,
                              .seconds = 1,
                              .peak_memory = 3 << 20,
                              .skipped = step == 5};
    if (const auto line = progress.add(metrics, 0).line) lines.push_back(*line);
  }
  const std::string speed = "2,000 tokens/s  " + format_bytes(3 << 20);
  CHECK(lines == std::vector{"step 1/6  loss 1.0000  " + speed,
                             "step 4/6  loss 3.0000  " + speed + "  " + format_duration(2) + " left",
                             "step 6/6  loss 6.0000  " + speed + "  1 skipped"});
}

TEST_CASE("a bar leaves out figures until it fits, and keeps the time left longest") {
  for (int columns = 30; columns < 140; ++columns) {
    Progress progress({.steps = 1000, .flops_per_token = 36.5e9, .peak_flops = 989e12});
    const StepMetrics metrics{.step = 500, .loss = 2, .tokens = 17'500, .seconds = 1, .peak_memory = int64_t{70} << 30};
    progress.add(metrics, columns);
    const std::string bar = progress.add(metrics, columns).bar.value();
    CHECK(std::ranges::count_if(bar, [](char byte) { return (byte & 0xC0) != 0x80; }) < columns);
    CHECK(bar.ends_with("8m20s left"));
    if (columns >= 80) CHECK(bar.ends_with("  loss 2.0000  17,500 tok/s  65% MFU  70.0 GiB  8m20s left"));
  }
}

TEST_CASE("what a private run says depends on nothing but the step, its rate and its epsilon") {
  const auto said = [](double noise, int columns) {
    Progress progress({.steps = 1234, .flops_per_token = 1e9});
    std::string text;
    for (int64_t step = 1; step <= 1234; ++step) {
      const auto count = static_cast<int64_t>(noise * 1000);
      const auto [line, bar] =
          progress.add({step, noise, noise, 0.5, count, noise, count, {}, false, 2.00001}, columns);
      text += line.value_or("") + bar.value_or("");
    }
    return text;
  };
  for (const int columns : {0, 80}) CHECK(said(0.001, columns) == said(100, columns));
  CHECK(said(1, 0).starts_with("step 1/1234  lr 0.5  epsilon 2.001step 13/1234"));
}

}  // namespace
}  // namespace trainer
