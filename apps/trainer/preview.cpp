#include <unistd.h>

#include <iostream>
#include <nlohmann/json.hpp>

#include "base/log.h"
#include "commands.h"
#include "config_command.h"
#include "data/sampler.h"
#include "data/transcript.h"
#include "inputs/new_tokens.h"

namespace trainer {
namespace {

struct PreviewFlags {
  int64_t count = 3;
  bool validation = false;
  bool json = false;
};

void print_json(const Dataset& data, const std::vector<int64_t>& indices) {
  nlohmann::ordered_json all{{"size", data.size()}, {"tokens", data.tokens()}, {"fingerprint", data.fingerprint()}};
  for (const int64_t index : indices) {
    const Sequence sequence = data.sequence(index);
    all["sequences"].push_back(
        {{"index", index}, {"tokens", sequence.tokens}, {"targets", sequence.targets}, {"starts", sequence.starts}});
    if (!sequence.prompts.empty()) all["sequences"].back()["prompts"] = sequence.prompts;
  }
  std::cout << all << '\n';
}

void preview(RunConfig config, const PreviewFlags& flags) {
  add_missing_markers(config);
  ModelInputs model = open_model(config.model, Fetch::tokenizer);
  // A new model's byte tokenizer is only a default, which says nothing about rows of ids.
  if (config.model.path.empty() && !config.model.tokenizer) model.tokenizer.reset();
  const DataSets sets = open_data(config, model, flags.validation ? Splits::validation : Splits::both);
  const std::optional<Dataset>& data = flags.validation ? sets.validation : sets.train;
  if (!data) throw SettingError("data.validation", "is not set; set it, or leave out --validation");

  log_private_losses(sets);
  if (data->is_private())
    log::warning("These are the first private records, as they are; a run draws its own in secret.");
  const bool shuffle = config.data.shuffle && !flags.validation && !data->is_private();
  const std::vector<int64_t> indices = Sampler(*data, flags.count, shuffle, config.train.seed).batch(0);
  if (flags.json) return print_json(*data, indices);
  const Marks marks = ::isatty(STDOUT_FILENO) != 0 ? Marks{"\x1b[32m⟦", "⟧\x1b[0m"} : Marks{"⟦", "⟧"};
  std::cout << format_text("The model learns to predict what is {}in these brackets{}.\n", marks.open, marks.close);
  for (const int64_t index : indices) {
    std::cout << format_text("\n=== Sequence {} of {}: ", index + 1, data->size())
              << transcript(data->sequence(index), model.tokenizer, marks);
  }
}

}  // namespace

void add_preview_command(CLI::App& app) {
  const auto flags = std::make_shared<PreviewFlags>();
  CLI::App& command = add_config_command(app, "preview", "Shows the first sequences of a run, with the targets marked",
                                         [flags](const LoadedConfig& loaded) { preview(loaded.config, *flags); });
  command.add_option("--count", flags->count, "How many sequences to show")->check(CLI::Range(1, 1'000'000));
  command.add_flag("--validation", flags->validation, "Shows data.validation instead of data.train");
  command.add_flag("--json", flags->json, "Prints the ids, targets and starts as JSON");
}

}  // namespace trainer
