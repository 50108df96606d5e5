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
  const DType type = resolve_recipe(config, shape, hardware, false).type;
  hardware.memory -= 2 * shape.layers * length * shape.kv_heads * shape.head_size * size_of(type);  // the cache
  const ResolvedRun run = worker.admit(resolve(config, nullptr, model, hardware, false));
  // Replay spares the CPU too the work of queueing each step. A GPU's stream replays once its graphs are tested.
  if (Device& device = *worker.device; device.kind() == DeviceKind::cpu)
    device.interpose(Lane::compute, std::make_unique<Replayer>(device.compute(), [](const std::string&) {}));
  return worker.start(run, weights_of(subject, model, run.parameters, worker.ranks));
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
    while (begun < bytes.size() && is_inner_byte(bytes[begun])) ++begun;
    const bool unfinished = begun < char_size(bytes.front());
    if (unfinished && begun == bytes.size()) return whole;
    whole += "\uFFFD";
    bytes.erase(0, unfinished ? begun : 1);
  }
}

Generation decode(Continuation& continuation, const std::vector<int32_t>& prompt, const Decoding& decoding) {
  Generation made{.prompt = prompt};
  std::string pending;
  const auto add = [&](const std::string& text) {
    made.text += text;
    decoding.show(text);
  };
  for (std::vector<int32_t> input = prompt; std::ssize(input) < continuation.room() && !made.ended;) {
    input = {decoding.choose(continuation.append(input), std::ssize(made.tokens))};
    made.ended = decoding.stops.contains(input.front());
    const Piece piece = made.tokens.empty() ? decoding.opening : Piece::continuation;
    made.tokens.push_back(input.front());
    if (!made.ended) pending += decoding.tokenizer.decode(input, piece);
    add(take_characters(pending));
  }
  if (!pending.empty()) add("\uFFFD");
  return made;
}

Generation generate(const GenerationRequest& request, const std::function<void(std::string_view)>& show) {
  RunConfig config{
      .device = request.device, .model = {.tokenizer = request.tokenizer}, .train = {.precision = request.precision}};
  const Subject subject = select_subject(config, request.model);
  choose_base(config, subject, request.lora_base);
  const ModelInputs model = open_subject(config, subject);
  if (!model.tokenizer) throw InputError("{} has no tokenizer; name one with --tokenizer", subject.name);
  const std::set<int64_t> stops = stop_tokens(model, request.stop_tokens);
  const std::vector<int32_t> prompt = encode_prompt(request.prompt, model);
  const int64_t context = model.description.architecture.context;
  const int64_t limit = std::min(request.max_tokens, context - std::ssize(prompt));
  if (limit < request.max_tokens) log::info("The model's context leaves room for {} new tokens.", limit);

  Worker worker(Ranks(), config.parallel.timeout);
  const int64_t length = std::ssize(prompt) + limit;
  Engine& engine = start(worker, config, model, subject, length);
  const AttentionShape shape = attention_shape(engine.rank_plan().recipe, engine.rank_plan().layout);
  Continuation continuation(engine, worker.ranks, length,
                            decoding_replayer(engine.device(), engine.kernels().backend(), shape));
  const auto choose = [&](std::span<const float> logits, int64_t position) {
    return choose_token(logits, request.sampling, position);
  };
  show(request.prompt);
  return decode(continuation, prompt,
                {*model.tokenizer, stops, request.prompt.empty() ? Piece::first : Piece::continuation, choose, show});
}

}  // namespace trainer
