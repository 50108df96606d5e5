#include "generate/generation.h"

#include "base/log.h"
#include "engine/fast_paths.h"
#include "generate/continuation.h"
#include "output/trained.h"
#include "planner/recipe.h"
#include "text/unicode.h"

namespace trainer {
namespace {

std::vector<int32_t> encode_prompt(const std::string& prompt, const ModelInputs& model) {
  std::vector<int32_t> ids = prompt_tokens(*model.tokenizer, prompt);
  if (ids.empty()) throw InputError("--prompt is empty, and the tokenizer has no token to begin with; give some text");
  const int64_t context = model.description.architecture.context;
  if (std::ssize(ids) >= context) {
    throw InputError("--prompt has {} tokens, which leaves no room in the model's context of {}; shorten it",
                     format_count(std::ssize(ids)), format_count(context));
  }
  return ids;
}

std::set<int64_t> stop_tokens(const ModelInputs& model, const std::vector<std::string>& named) {
  std::set<int64_t> stops = end_tokens(model);
  for (const std::string& token : named) {
    const auto id = model.tokenizer->find(token);
    if (!id) throw InputError("--stop is \"{}\", which is not one token; spell it as the tokenizer's files do", token);
    stops.insert(*id);
  }
  return stops;
}

/// Loads the model for one sequence of `length` tokens.
Engine& start(Worker& worker, RunConfig config, const ModelInputs& model, const Subject& subject, int64_t length) {
  config.data.sequence_length = length;
  config.train.batch_size = 1;
  worker.open_hardware(config.device);
  Hardware hardware = worker.hardware;
  const Architecture& shape = model.description.architecture;
  hardware.memory -=
      Continuation::Shape{shape, resolve_recipe(config, shape, hardware, false).type, length}.cache_bytes();
  const ResolvedRun run = worker.admit(resolve(config, nullptr, model, hardware, false));
  // Replay spares the CPU too the work of queueing each step. A GPU's stream replays once its graphs are tested.
  if (Device& device = *worker.device; device.kind() == DeviceKind::cpu)
    device.interpose(Lane::compute, std::make_unique<Replayer>(device.compute(), [](const std::string&) {}));
  return worker.start(run, weights_of(subject, model, run.parameters, worker.ranks));
}

Continuation continuation_on(Engine& engine) {
  const Recipe& recipe = engine.rank_plan().recipe;
  const auto forward = [&engine](const Sequence& sequence, const Decoding& decoding) {
    engine.evaluate({&sequence, 1}, &decoding);
    engine.finish();
  };
  const AttentionShape shape = attention_shape(recipe, engine.rank_plan().layout);
  return {engine.device(),
          {recipe.architecture, recipe.type, recipe.sequence_length},
          forward,
          decoding_replayer(engine.device(), engine.kernels().backend(), shape)};
}

}  // namespace

std::vector<int32_t> prompt_tokens(const Tokenizer& tokenizer, const std::string& prompt) {
  std::vector<int32_t> ids = tokenizer.encode_prompt(prompt);
  // With neither text nor a BOS, the end of an earlier document is the only way to begin.
  if (ids.empty() && tokenizer.eos()) ids.push_back(*tokenizer.eos());
  return ids;
}

std::string take_characters(std::string& bytes) {
  std::string whole;
  for (;;) {
    const size_t valid = std::min(text::find_invalid_utf8(bytes), bytes.size());
    whole += bytes.substr(0, valid);
    bytes.erase(0, valid);
    if (bytes.empty()) return whole;
    size_t begun = 1;
    while (begun < bytes.size() && text::is_inner_byte(bytes[begun])) ++begun;
    const bool unfinished = begun < text::char_size(bytes.front());
    if (unfinished && begun == bytes.size()) return whole;
    whole += "\uFFFD";
    bytes.erase(0, unfinished ? begun : 1);
  }
}

Generation generate(const GenerationRequest& request, const std::function<void(std::string_view)>& show) {
  RunConfig config{
      .device = request.device, .model = {.tokenizer = request.tokenizer}, .train = {.precision = request.precision}};
  const Subject subject = select_subject(config, request.model);
  choose_base(config, subject, request.lora_base);
  const ModelInputs model = open_subject(config, subject);
  if (!model.tokenizer) throw InputError("{} has no tokenizer; name one with --tokenizer", subject.name);
  const std::set<int64_t> stops = stop_tokens(model, request.stop_tokens);
  Generation made{.prompt = encode_prompt(request.prompt, model)};
  const int64_t context = model.description.architecture.context;
  const int64_t limit = std::min(request.max_tokens, context - std::ssize(made.prompt));
  if (limit < request.max_tokens) log::info("The model's context leaves room for {} new tokens.", limit);

  Worker worker(Ranks(), config.parallel.timeout);
  Continuation continuation = continuation_on(start(worker, config, model, subject, std::ssize(made.prompt) + limit));
  std::string pending;
  const auto add = [&](const std::string& text) {
    made.text += text;
    show(text);
  };
  show(request.prompt);
  for (std::vector<int32_t> input = made.prompt; std::ssize(made.tokens) < limit && !made.ended;) {
    input = {choose_token(continuation.append(input), request.sampling, std::ssize(made.tokens))};
    made.ended = stops.contains(input.front());
    const bool opens = request.prompt.empty() && made.tokens.empty();
    made.tokens.push_back(input.front());
    if (!made.ended) pending += model.tokenizer->decode(input, opens ? Piece::first : Piece::continuation);
    add(take_characters(pending));
  }
  if (!pending.empty()) add("\uFFFD");
  return made;
}

}  // namespace trainer
