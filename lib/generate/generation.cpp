#include "generate/generation.h"

#include "base/log.h"
#include "engine/fast_paths.h"
#include "generate/continuation.h"
#include "generate/prompting.h"
#include "output/trained.h"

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
void start(Session& session, const Subject& subject, int64_t length) {
  session.config.data.sequence_length = length;
  session.config.train.batch_size = 1;
  session.open_hardware();
  const Architecture& model = session.model.description.architecture;
  const DType type = settle_recipe(session.config, model, session.hardware, false).type;
  session.hardware.memory -= Continuation::Shape{model, type, length}.cache_bytes();
  session.settle(false);
  // Replay spares the CPU too the work of queueing each step. A GPU's stream replays once its graphs are tested.
  if (Device& device = *session.device; device.kind() == DeviceKind::cpu)
    device.interpose(Lane::compute, std::make_unique<Replayer>(device.compute(), [](const std::string&) {}));
  session.start(weights_of(subject, session.model, session.parameters(), session.ranks));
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

Generation generate(const GenerationRequest& request, const std::function<void(std::string_view)>& show) {
  Session session(
      {.device = request.device, .model = {.tokenizer = request.tokenizer}, .train = {.precision = request.precision}},
      Ranks());
  const Subject subject = select_subject(session.config, request.model);
  choose_base(session.config, subject, request.lora_base);
  const ModelInputs& model = session.model = open_subject(session.config, subject);
  if (!model.tokenizer) throw InputError("{} has no tokenizer; name one with --tokenizer", subject.name);
  const std::set<int64_t> stops = stop_tokens(model, request.stop_tokens);
  Generation made{.prompt = encode_prompt(request.prompt, model)};
  const int64_t context = model.description.architecture.context;
  const int64_t limit = std::min(request.max_tokens, context - std::ssize(made.prompt));
  if (limit < request.max_tokens) log::info("The model's context leaves room for {} new tokens.", limit);
  start(session, subject, std::ssize(made.prompt) + limit);

  Continuation continuation = continuation_on(*session.engine);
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
