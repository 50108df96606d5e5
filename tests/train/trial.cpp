#include "train/trial.h"

#include "checkpoint/loading.h"
#include "families/description.h"
#include "support/devices.h"

namespace trainer::test {

Recipe small_recipe(const std::string& family) {
  NewModelConfig shape{.family = family.substr(0, family.find('-')),
                       .layers = 3,
                       .hidden = 24,
                       .heads = 4,
                       .mlp = 37,
                       .vocabulary = 53,
                       .context = 19};
  if (family == "gptj" || family.starts_with("neox")) shape.rotary = 4;
  if (family == "neox-serial") shape.parallel_residual = false;
  if (family == "qwen3") shape.kv_heads = 2;
  if (family == "mixtral" || family.ends_with("moe")) {
    shape.experts = family == "qwen2_moe" ? 9 : 8;
    shape.active_experts = family == "mixtral" ? 2 : 3;
    shape.mlp = 11;
  }
  Recipe recipe{.architecture = describe_new_model(shape, 0, {}).architecture,
                .clip_norm = 0.5,
                .seed = 5,
                .sequence_length = 13,
                .batch_size = 7};
  recipe.architecture.init_std = 0.3;
  recipe.optimizer = {.name = OptimizerKind::sgd, .momentum = 0.5};
  return recipe;
}

std::vector<Sequence> sequences_for(const Recipe& recipe, int64_t count, uint64_t seed) {
  const Random random(seed, Purpose::shuffle);
  uint64_t drawn = 0;
  const auto below = [&](int64_t bound) { return static_cast<int32_t>(random.bits(drawn++) % bound); };
  std::vector<Sequence> sequences(count);
  const auto add_part = [&](Sequence& sequence, int32_t unlabelled, int32_t labelled) {
    sequence.starts.push_back(static_cast<int32_t>(sequence.tokens.size()));
    for (int32_t i = 0; i <= unlabelled + labelled; ++i) {
      sequence.tokens.push_back(below(recipe.architecture.vocabulary));
      sequence.targets.push_back(-1);
      if (i > unlabelled) sequence.targets.rbegin()[1] = sequence.tokens.back();
    }
  };
  for (Sequence& sequence : sequences) {
    if (const auto& preference = recipe.tuning.preference) {
      const int32_t pairs = recipe.privacy ? 1 : 1 + below(2);
      const int64_t longest = recipe.sequence_length / pairs;
      for (int32_t pair = 0; pair < pairs; ++pair) {
        const int32_t prompt = sequence.prompts.emplace_back(1 + below(longest - 1));
        const int32_t unlabelled = preference->labels_prompt() ? 0 : prompt - 1;
        add_part(sequence, unlabelled, prompt - unlabelled + below(longest - prompt));
        add_part(sequence, 0, 1 + below(longest - prompt));
      }
      continue;
    }
    const int64_t length = below(2) == 0 ? recipe.sequence_length : 1 + below(recipe.sequence_length);
    for (int32_t i = 0; i < length; ++i) {
      sequence.tokens.push_back(below(recipe.architecture.vocabulary));
      sequence.targets.push_back(below(5) == 0 ? -1 : below(recipe.architecture.vocabulary));
      if (i == 0 || below(9) == 0) sequence.starts.push_back(i);
    }
  }
  return sequences;
}

Outcome run_on_layout(const Recipe& recipe, const Layout& layout, const Ranks& ranks, Pacing pacing, Drill drill) {
  const auto device = test::device(1, pacing);
  Engine engine(RankPlan(recipe, layout, ranks.rank()), *device, open_mesh(ranks, layout.mesh, device->kind()),
                Kernels(device->compute(), drill.backend.value_or(backend_of(device->kind()))),
                drill.secret ? *drill.secret : agree_on_secret(ranks));
  const std::vector<ParamSpec>& parameters = engine.rank_plan().decoder.parameters;
  // Biases and LoRA's B start at zero, which would hide faults.
  const ParamSource nowhere_zero = [&](ParamSpec spec, Range elements, float* out) {
    if (spec.fill != Fill::normal) spec.fill_scale = 0.3F;
    const float mean = spec.fill == Fill::ones ? 1 : 0;
    spec.fill = Fill::normal;
    if (drill.blank_routers && spec.tensor.ends_with("mlp.gate.weight")) spec.fill_scale = 0;
    random_source(recipe.seed)(spec, elements, out);
    for (int64_t i = 0; i < elements.size(); ++i) out[i] += mean;
    for (int64_t i = elements.begin; spec.name() == parameters[0].name() && i < elements.end; ++i) {
      if (i / spec.cols == drill.poisoned_token) out[i - elements.begin] = 3e38F;
    }
  };
  load_weights(engine.store(), parameters, nowhere_zero, *device, engine.kernels(), ranks);
  if (recipe.type == DType::fp16 && !recipe.privacy) engine.optimizer().set_state({.loss_scale = 64});

  Outcome outcome;
  const auto finish = [&] {
    const StepResult result = engine.finish();
    outcome.losses.push_back(result.loss());
    outcome.norms.push_back(result.state.gradient_norm);
  };
  if (drill.steps.empty()) {
    drill.steps = {sequences_for(recipe, recipe.privacy ? 17 : recipe.batch_size, 1), sequences_for(recipe, 2, 2)};
    if (recipe.privacy) drill.steps.emplace_back();
  }
  const std::vector<Sequence> held_out = sequences_for(recipe, recipe.batch_size - 1, 3);
  for (const std::vector<Sequence>& batch : drill.steps) engine.score_reference(batch, ranks);
  engine.score_reference(held_out, ranks);
  // Against its own scores every pair would have the same weight at first, which would hide faults.
  std::vector<PairScores> shifted(engine.reference().all().begin(), engine.reference().all().end());
  for (PairScores& scores : shifted) scores.sides[0] += static_cast<float>(scores.key[0]) / 64 - 2;
  engine.reference() = {};
  engine.reference().add(shifted);
  for (int64_t step = 0; step < std::ssize(drill.steps); ++step) {
    engine.train(drill.steps[step], step, step == 0 ? 0.2 : 0.1);
    if (step > 0) finish();
  }
  finish();
  engine.evaluate(held_out);
  finish();

  engine.drain();
  Staging staging(*device, engine.kernels());
  for (const auto& [field, values] :
       {std::pair{Field::first_moment, &outcome.gradients}, {Field::master, &outcome.weights}}) {
    const ParamSource source = gathering_source(engine.store(), parameters, field, staging, ranks);
    for (const ParamSpec& spec : parameters) {
      if (!spec.trained) continue;
      (*values)[spec.name()].assign(spec.size(), NAN);
      source(spec, {0, spec.size()}, (*values)[spec.name()].data());
    }
  }
  return outcome;
}

std::optional<Ranks> first_ranks(int count) {
  if (count > world().size()) return {};
  const Ranks ranks = world().split(world().rank() < count ? 0 : 1, world().rank());
  return world().rank() < count ? std::optional(ranks) : std::nullopt;
}

std::pair<double, std::string> worst_difference(const std::map<std::string, std::vector<float>>& found,
                                                const std::map<std::string, std::vector<float>>& expected) {
  std::pair<double, std::string> worst;
  for (const auto& [name, values] : expected) {
    // The floor is for gradients that are zero but for rounding, such as that of K's bias.
    double scale = 0.01;
    for (const float value : values) scale = std::max<double>(scale, std::abs(value));
    for (size_t i = 0; i < values.size(); ++i) {
      const double error = std::abs(found.at(name)[i] - values[i]) / scale;
      if (!(error <= worst.first)) worst = {std::isnan(error) ? INFINITY : error, name};
    }
  }
  return worst;
}

}  // namespace trainer::test
