#include <cmath>
#include <iostream>

#include "choice_option.h"
#include "commands.h"
#include "families/json_config.h"
#include "generate/generation.h"

namespace trainer {
namespace {

struct GenerateFlags {
  GenerationRequest request;
  std::optional<double> temperature, top_p;
  bool json = false;
};

void run_generation(GenerateFlags flags) {
  Sampling& sampling = flags.request.sampling;
  sampling.temperature = flags.temperature.value_or(flags.top_p ? 1 : 0);
  sampling.top_p = flags.top_p.value_or(1);
  if (!std::isfinite(sampling.temperature) || sampling.temperature < 0) {
    throw InputError("--temperature is {}, but must be 0 or more", sampling.temperature);
  }
  if (std::isnan(sampling.top_p) || sampling.top_p <= 0 || sampling.top_p > 1) {
    throw InputError("--top-p is {}, but must be above 0 and at most 1", sampling.top_p);
  }
  const Generation made = generate(flags.request, [&](std::string_view text) {
    if (!flags.json && !(std::cout << text << std::flush)) throw Error("cannot write to standard output");
  });
  JsonConfig json;
  json.set("prompt_tokens", std::vector<int64_t>(made.prompt.begin(), made.prompt.end()));
  json.set("tokens", std::vector<int64_t>(made.tokens.begin(), made.tokens.end()));
  json.set("text", made.text);
  json.set("ended", made.ended);
  std::cout << (flags.json ? json.dump_compact() : "") << '\n';
}

}  // namespace

void add_generate_command(CLI::App& app) {
  const auto flags = std::make_shared<GenerateFlags>();
  GenerationRequest& request = flags->request;
  CLI::App& command = *app.add_subcommand("generate", "Continues a prompt");
  command.add_option("--model", request.model, "A model, an adapter, a checkpoint or a run")->required();
  command.add_option("--prompt", request.prompt, "The text to continue")->required();
  command.add_option("--max-tokens,--max-new-tokens", request.max_tokens, "The most tokens to add")
      ->check(CLI::Range(1, INT32_MAX))
      ->capture_default_str();
  command.add_option("--temperature", flags->temperature,
                     "0 takes the likeliest token; by default 0, or 1 with --top-p");
  command.add_option("--top-p", flags->top_p, "Draws from the likeliest tokens that hold this much probability");
  command.add_option("--seed", request.sampling.seed, "The same seed draws the same text")->capture_default_str();
  command.add_option("--stop", request.stop_tokens, "A token that ends the text, beside the model's EOS");
  command.add_option("--tokenizer", request.tokenizer, "A file, a folder, a hub id, or bytes; by default the model's");
  add_choice(command, "--device", request.device, "By default a GPU if there is one",
             {{"cpu", DeviceKind::cpu}, {"cuda", DeviceKind::cuda}});
  add_choice(command, "--precision", request.precision, "By default as train.precision",
             {{"fp32", Precision::fp32}, {"bf16", Precision::bf16}, {"fp16", Precision::fp16}});
  add_choice(command, "--lora-base", request.lora_base, "How an adapter's base is stored; by default as in training",
             {{"native", BaseStorage::native}, {"nf4", BaseStorage::nf4}});
  command.add_flag("--json", flags->json, "Prints the ids and the new text as one JSON object");
  command.callback([flags] { run_generation(*flags); });
}

}  // namespace trainer
