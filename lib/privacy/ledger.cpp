#include "privacy/ledger.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/sizes.h"

namespace trainer {
namespace {

using Json = nlohmann::ordered_json;

constexpr int format_version = 1;

constexpr const char* assumptions =
    "The guarantee is for adding or removing one record, and a person with several records is protected less. The "
    "number of records, the settings, the starting weights and any validation data and prompts are taken to be public. "
    "It covers this run's checkpoints, evaluations and samples as well as its result. It does not cover other runs on "
    "the same data, such as those that tuned the settings, whose costs add up; nor anyone who could watch the job's "
    "timing, memory or unfinished files, or read its token cache. Noise and sampling came from a cryptographic "
    "generator, in floating point, under keys that were not kept.";

/// JSON has no infinity, and writes null for it.
double epsilon_in(const Json& json) {
  return json.at("epsilon").is_null() ? INFINITY : json.at("epsilon").get<double>();
}

}  // namespace

Ledger::Cost Ledger::total() const {
  Cost sum{epsilon, delta};
  for (const Cost& run : earlier_runs) sum = {sum.epsilon + run.epsilon, sum.delta + run.delta};
  return sum;
}

std::string Ledger::to_json() const {
  Json json{{"format", format_version},
            {"epsilon", epsilon},
            {"delta", delta},
            {"unit", unit},
            {"steps", steps},
            {"noise_multiplier", noise_multiplier},
            {"clip_norm", clip_norm},
            {"sampling_rate", mechanism().rate},
            {"batch_size", batch_size},
            {"records", records},
            {"earlier_runs", Json::array()},
            {"statement", statement()}};
  for (const Cost& run : earlier_runs) json["earlier_runs"].push_back({{"epsilon", run.epsilon}, {"delta", run.delta}});
  return json.dump(1) + '\n';
}

Ledger Ledger::from_json(const std::string& text, const std::string& origin) {
  const auto damaged = [&](std::string_view fault) {
    return InputError(
        "{} is not a whole privacy ledger ({}), so what the run has spent is unknown; put it back from a "
        "copy, or choose another output",
        origin, fault);
  };
  try {
    const Json json = Json::parse(text);
    if (json.at("format") != format_version) {
      throw InputError(
          "{} is a privacy ledger of format {}, and this trainer reads format {}; use the one that wrote it", origin,
          json.at("format").dump(), format_version);
    }
    Ledger ledger{json.at("unit"),      json.at("records"), json.at("batch_size"), json.at("noise_multiplier"),
                  json.at("clip_norm"), json.at("delta"),   json.at("steps"),      epsilon_in(json)};
    for (const Json& run : json.at("earlier_runs")) ledger.earlier_runs.push_back({epsilon_in(run), run.at("delta")});
    if (ledger.steps < 0) throw damaged("its steps are negative");
    return ledger;
  } catch (const Json::exception& error) {
    throw damaged(error.what());
  }
}

std::string Ledger::statement() const {
  std::string text = format_text(
      "Trained with DP-SGD, and differentially private at **epsilon {}, delta {}**. The unit protected is a record: "
      "{}. "
      "Each of {} steps took each of {} records with probability {:.6g} (Poisson sampling), clipped each record's "
      "gradient to norm {}, and added Gaussian noise of {} times that norm. Epsilon is from a privacy loss "
      "distribution "
      "accountant. {}",
      format_epsilon(epsilon), delta, unit, format_count(steps), format_count(records), mechanism().rate, clip_norm,
      noise_multiplier, assumptions);
  if (earlier_runs.empty()) return text;
  return text + format_text(
                    " With the runs that came before it in the same folder, the cost is at most epsilon {}, "
                    "delta {:.6g}.",
                    format_epsilon(total().epsilon), total().delta);
}

}  // namespace trainer
