#include "report/metrics.h"

#include <simdjson.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/log.h"

namespace trainer {
namespace {

using Json = nlohmann::ordered_json;

std::optional<MetricsRow> parse_row(simdjson::dom::parser& parser, const std::string& line) {
  simdjson::dom::object object;
  MetricsRow row;
  if (parser.parse(line).get(object) || object["step"].get(row.step)) return {};
  for (const auto [key, element] : object) {
    double value = 0;
    if (key == "skipped") row.skipped = true;
    if (element.get(value)) continue;
    if (key == "tokens") row.tokens = value;
    if (key == "step_seconds") row.seconds = value;
    const auto* measure = std::ranges::find(measures, key, &Measure::key);
    if (measure != measures.end()) row.values.at(measure - measures.begin()) = value;
  }
  if (simdjson::dom::object losses; !object["eval_losses"].get(losses)) {
    for (const auto [name, element] : losses) {
      if (double loss = 0; !element.get(loss)) row.source_losses.emplace_back(name, loss);
    }
  }
  int64_t number = 0;
  std::string_view prompt;
  std::string_view completion;
  if (!object["prompt"].get(prompt) && !object["completion"].get(completion) && !object["number"].get(number)) {
    row.sample = Sample{number, std::string(prompt), std::string(completion)};
  }
  return row;
}

}  // namespace

MetricsFile::MetricsFile(const fs::path& path, int64_t step) : file_(path, File::Mode::write) {
  std::ifstream lines(path);
  simdjson::dom::parser parser;
  // A line that the end of the file cuts off was being written when the run died.
  for (std::string line; step > 0 && std::getline(lines, line) && !lines.eof();) {
    const MetricsRow row = parse_row(parser, line).value_or(MetricsRow{});
    if (row.step > step) break;
    size_ += std::ssize(line) + 1;
    earlier_seconds_ += row.seconds;
  }
  fs::resize_file(path, size_);
}

MetricsRow MetricsFile::add_step(const StepMetrics& metrics) {
  if (metrics.epsilon)
    return append(Json{{"step", metrics.step}, {"lr", metrics.lr}, {"epsilon", *metrics.epsilon}}.dump());
  Json row{{"step", metrics.step},
           {"loss", metrics.loss},
           {"grad_norm", metrics.grad_norm},
           {"lr", metrics.lr},
           {"tokens", metrics.tokens},
           {"step_seconds", metrics.seconds},
           {"tokens_per_second", static_cast<double>(metrics.tokens) / metrics.seconds},
           {"peak_memory_bytes", metrics.peak_memory}};
  if (const auto& of = metrics.experts)
    row.update({{"router_loss", of->router_loss}, {"busiest_expert", of->busiest}, {"unused_experts", of->unused}});
  for (const auto& [key, value] : metrics.pairs) row[key] = value;
  if (metrics.loss_scale) row["loss_scale"] = *metrics.loss_scale;
  if (metrics.skipped) row["skipped"] = true;
  return append(row.dump());
}

MetricsRow MetricsFile::add_evaluation(int64_t step, double loss, const SourceLosses& by_source,
                                       const PairMetrics& pairs) {
  Json row{{"step", step}, {"eval_loss", loss}};
  if (pairs.empty()) row["eval_perplexity"] = std::exp(loss);
  for (const auto& [key, value] : pairs) row["eval_" + key] = value;
  for (const auto& [name, part] : by_source) row["eval_losses"][name] = part;
  return append(row.dump(-1, ' ', false, Json::error_handler_t::replace));
}

MetricsRow MetricsFile::add_sample(int64_t step, const Sample& sample) {
  return append(
      Json{{"step", step}, {"number", sample.number}, {"prompt", sample.prompt}, {"completion", sample.completion}}
          .dump());
}

MetricsRow MetricsFile::append(const std::string& object) {
  const std::string line = object + '\n';
  file_.write(size_, line.data(), std::ssize(line));
  size_ += std::ssize(line);
  simdjson::dom::parser parser;
  return parse_row(parser, line).value();
}

void read_metrics(const fs::path& path, const std::function<void(const MetricsRow&)>& visit) {
  const File readable(path, File::Mode::read);
  std::ifstream lines(path);
  simdjson::dom::parser parser;
  int64_t number = 0;
  bool has_warned = false;
  for (std::string line; std::getline(lines, line);) {
    ++number;
    if (const std::optional<MetricsRow> row = parse_row(parser, line)) {
      visit(*row);
    } else if (!has_warned && !lines.eof() && line.find_first_not_of(" \t\r") != std::string::npos) {
      log::warning("{}:{} is not a JSON object with a step; such lines are left out", path.string(), number);
      has_warned = true;
    }
  }
}

}  // namespace trainer
