#include <cmath>
#include <iostream>

#include "base/log.h"
#include "base/terminal.h"
#include "commands.h"
#include "families/json_config.h"
#include "output/trained.h"
#include "worker_command.h"

namespace trainer {
namespace {

struct EvalFlags {
  std::optional<std::string> model;
  bool json = false;
};

void print_score(Worker& worker, const RunConfig& config, const EvalFlags& flags) {
  const auto [subject, evaluation] = score(worker, config, flags.model);
  if (!worker.ranks.leads()) return;
  const auto& [loss, targets, terms, pairs, by_source] = evaluation;
  if (!std::isfinite(loss)) throw Error("the loss of {} is {}", subject.name, loss);
  JsonConfig losses;
  for (const auto& [source, part] : by_source) {
    if (!flags.json) log::info("loss {:.6f} on {}", part, terminal::printable(source));
    losses.set(source, part);
  }
  if (!flags.json && !pairs.empty()) {
    std::cout << format_text("loss {:.6f}", loss);
    for (const auto& [key, value] : pairs) std::cout << format_text("  {} {:.4f}", key, value);
    std::cout << format_text("  pairs {}\n", terms);
    return;
  }
  if (!flags.json) {
    std::cout << format_text("loss {:.6f}  perplexity {:.4f}  tokens {}\n", loss, std::exp(loss), targets);
    return;
  }
  JsonConfig json;
  json.set("model", subject.name);
  json.set("kind", subject.kind);
  json.set("loss", loss);
  if (pairs.empty()) json.set("perplexity", std::exp(loss));
  for (const auto& [key, value] : pairs) json.set(key, value);
  if (!pairs.empty()) json.set("pairs", terms);
  json.set("tokens", targets);
  if (!by_source.empty()) json.set("losses", losses);
  std::cout << json.dump_compact() << '\n';
}

}  // namespace

void add_eval_command(CLI::App& app) {
  const auto flags = std::make_shared<EvalFlags>();
  const auto action = [flags](Worker& worker, const RunConfig& config) { print_score(worker, config, *flags); };
  CLI::App& command = add_worker_command(app, "eval", "Measures the loss and perplexity on data.validation", action);
  command.add_option(
      "--model", flags->model,
      "A model, an adapter, a checkpoint or a run; by default this run's newest weights, else model.path");
  command.add_flag("--json", flags->json, "Prints one JSON object");
}

}  // namespace trainer
