#include <chrono>
#include <iostream>

#include "base/log.h"
#include "choice_option.h"
#include "commands.h"
#include "families/json_config.h"
#include "generate/generation.h"
#include "generate/prompts.h"
#include "worker_command.h"

namespace trainer {
namespace {

struct GenerateFlags {
  GenerationRequest request;
  std::optional<std::string> prompt, prompts;
  bool json = false;
};

void print(std::string_view text) {
  if (!(std::cout << text << std::flush)) throw Error("cannot write to standard output");
}

void print_json(const Generation& made) {
  JsonConfig json;
  json.set("prompt_tokens", std::vector<int64_t>(made.prompt.begin(), made.prompt.end()));
  json.set("tokens", std::vector<int64_t>(made.tokens.begin(), made.tokens.end()));
  json.set("text", made.text);
  json.set("ended", made.ended);
  print(json.dump_compact() + '\n');
}

void complete_one(Generator& generator, const std::vector<Prompt>& prompts, const GenerateFlags& flags, bool leads) {
  const int64_t room = generator.context() - std::ssize(prompts.front().tokens);
  if (room < flags.request.max_tokens) log::info("The model's context leaves room for {} new tokens.", room);
  generator.start(prompts);
  if (flags.json) return generator.complete(prompts, print_json);
  if (leads) print(*flags.prompt);
  generator.complete(prompts, [](const Generation&) { print("\n"); }, print);
}

void complete_all(Generator& generator, const std::vector<Prompt>& prompts) {
  generator.start(prompts);
  const auto began = std::chrono::steady_clock::now();
  int64_t tokens = 0;
  int64_t cut_short = 0;
  generator.complete(prompts, [&](const Generation& made) {
    print_json(made);
    tokens += std::ssize(made.tokens);
    cut_short += made.ended ? 0 : 1;
  });
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - began;
  log::info("Generated {} tokens for {} prompts in {:.2f} s; {} reached --max-tokens or the context's end.",
            format_count(tokens), format_count(std::ssize(prompts)), time.count(), format_count(cut_short));
}

void run_generation(Worker& worker, const GenerateFlags& flags) {
  Generator generator(worker, flags.request);
  Prompter prompter(generator.tokenizer(), generator.context());
  const std::vector<Prompt> prompts = from_leader(worker.ranks, [&] {
    return flags.prompts ? prompter.of_file(expand_home(*flags.prompts)) : std::vector{prompter.of_flag(*flags.prompt)};
  });
  flags.prompts ? complete_all(generator, prompts) : complete_one(generator, prompts, flags, worker.ranks.leads());
}

void add_sampling_flags(CLI::App& command, GenerationRequest& request) {
  SamplingFlags& sampling = request.sampling;
  command.add_option("--temperature", sampling.temperature, "Divides the logits; 0 takes the likeliest token");
  command.add_option("--top-k", sampling.top_k, "Draws from so many of the likeliest tokens; 0: from all");
  command.add_option("--top-p", sampling.top_p, "Draws from the likeliest tokens that hold this much probability");
  command.add_option("--min-p", sampling.min_p, "Draws from the tokens with this share of the highest probability");
  command.add_option("--repetition-penalty", sampling.repetition_penalty, "Above 1, makes the text's tokens rarer");
  command.add_option("--seed", sampling.seed, "The same seed draws the same text")->capture_default_str();
  command.add_flag_callback(
      "--no-generation-config", [&request] { request.uses_generation_config = false; },
      "Takes no default for those flags from generation_config.json");
}

void add_model_flags(CLI::App& command, GenerationRequest& request) {
  command.add_option("--tokenizer", request.tokenizer, "A file, a folder, a hub id, or bytes; by default the model's");
  add_choice(command, "--device", request.device, "By default a GPU if there is one",
             {{"cpu", DeviceKind::cpu}, {"cuda", DeviceKind::cuda}});
  add_choice(command, "--precision", request.precision, "By default as train.precision",
             {{"fp32", Precision::fp32}, {"bf16", Precision::bf16}, {"fp16", Precision::fp16}});
  add_choice(command, "--lora-base", request.lora_base, "How an adapter's base is stored; by default as in training",
             {{"native", BaseStorage::native}, {"nf4", BaseStorage::nf4}});
  command.add_flag("--nf4", request.nf4, "Stores the blocks' weights in 4 bits")->excludes("--lora-base");
  command.add_option("--tensor", request.tensor, "Under mpirun, the tensor-parallel degree; by default the highest");
}

}  // namespace

void add_generate_command(CLI::App& app) {
  const auto flags = std::make_shared<GenerateFlags>();
  GenerationRequest& request = flags->request;
  CLI::App& command = *app.add_subcommand("generate", "Completes a prompt or a file of prompts, or chats");
  command.add_option("--model", request.model, "A model, an adapter, a checkpoint or a run")->required();
  command.add_option("--prompt", flags->prompt, "The text to continue");
  command.add_option("--prompts", flags->prompts, "A prompt or a conversation in each row; prints JSON lines")
      ->type_name("FILE")
      ->excludes("--prompt");
  command.add_option("--max-tokens,--max-new-tokens", request.max_tokens, "The most tokens to add")
      ->check(CLI::Range(1, INT32_MAX))
      ->capture_default_str();
  command.add_option("--stop", request.stop_tokens, "A token that ends the text, beside the model's EOS");
  command.add_option("--batch-size", request.batch_size, "The most prompts to complete at once")
      ->check(CLI::Range(1, 4096))
      ->capture_default_str();
  add_sampling_flags(command, request);
  add_model_flags(command, request);
  command.add_flag("--json", flags->json, "Prints the ids and the new text as one JSON object");
  command.callback([flags] {
    if (!flags->prompt && !flags->prompts) throw InputError("give --prompt or --prompts; see trainer generate --help");
    check_flags(flags->request.sampling);
    run_on_worker(ParallelConfig{}.timeout, [&](Worker& worker) { run_generation(worker, *flags); });
  });
}

}  // namespace trainer
