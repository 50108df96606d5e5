#include <cmath>
#include <iostream>

#include "base/error.h"
#include "commands.h"
#include "families/json_config.h"
#include "privacy/accountant.h"
#include "privacy/ledger.h"

namespace trainer {
namespace {

struct PrivacyFlags {
  double rate = 0;
  std::optional<double> sigma;
  std::optional<double> epsilon;
  int64_t steps = 0;
  double delta = 0;
  bool json = false;
};

void check(const PrivacyFlags& flags) {
  const auto require = [](bool holds, const char* flag, auto value, const char* constraint) {
    if (!holds) throw InputError("{} is {}; it must be {}", flag, value, constraint);
  };
  if (flags.sigma.has_value() == flags.epsilon.has_value()) {
    throw InputError("give either --noise-multiplier, to learn epsilon, or --epsilon, to learn the noise multiplier");
  }
  const double given = flags.sigma ? *flags.sigma : *flags.epsilon;
  require(given > 0 && std::isfinite(given), flags.sigma ? "--noise-multiplier" : "--epsilon", given, "above 0");
  require(flags.rate > 0 && flags.rate <= 1, "--sampling-rate", flags.rate,
          "above 0 and at most 1: the batch size over the number of records");
  require(flags.steps >= 1 && flags.steps <= 1'000'000'000'000, "--steps", flags.steps, "from 1 to a trillion");
  require(flags.delta > 0 && flags.delta < 1, "--delta", flags.delta, "between 0 and 1, such as 1e-6");
}

void answer(const PrivacyFlags& flags) {
  check(flags);
  const double sigma = flags.sigma ? *flags.sigma : least_noise(flags.rate, flags.steps, *flags.epsilon, flags.delta);
  const double epsilon = epsilon_after({flags.rate, sigma}, flags.steps, flags.delta);
  if (!flags.json) {
    std::cout << format_text("epsilon {}  delta {}  noise_multiplier {}\n", format_epsilon(epsilon), flags.delta,
                             sigma);
    return;
  }
  JsonConfig json;
  json.set("epsilon", epsilon);
  json.set("delta", flags.delta);
  json.set("noise_multiplier", sigma);
  json.set("sampling_rate", flags.rate);
  json.set("steps", flags.steps);
  std::cout << json.dump_compact() << '\n';
}

}  // namespace

void add_privacy_command(CLI::App& app) {
  const auto flags = std::make_shared<PrivacyFlags>();
  CLI::App& command =
      *app.add_subcommand("privacy", "Works out DP-SGD's epsilon from its noise, or the other way round");
  command.add_option("--sampling-rate", flags->rate, "The batch size over the number of records")->required();
  command.add_option("--steps", flags->steps, "Optimizer steps")->required();
  command.add_option("--delta", flags->delta, "Below one over the number of records")->required();
  command.add_option("--noise-multiplier", flags->sigma, "The noise's deviation over the clipping norm");
  command.add_option("--epsilon", flags->epsilon, "The budget, for which the least noise is found");
  command.add_flag("--json", flags->json, "Prints one JSON object");
  command.callback([flags] { answer(*flags); });
}

}  // namespace trainer
