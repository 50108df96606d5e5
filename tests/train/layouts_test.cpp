// Every layout, with every feature, must reproduce what one rank computes in one micro-batch.

#include <atomic>
#include <catch2/catch_test_macros.hpp>
#include <format>

#include "kernels/cpu/backend.h"
#include "support/batched_gemm.h"
#include "support/devices.h"
#include "support/folders.h"
#include "train/trial.h"

namespace trainer {
namespace {

struct Feature {
  const char* family;
  const char* name;
  void (*apply)(Recipe&);
};

void plain(Recipe& /*recipe*/) {}
void dropout(Recipe& recipe) { recipe.tuning.dropout = 0.2; }

void mixed_frozen(Recipe& recipe) {
  recipe.tuning.freeze = {"*wte*", "*.h.0.*", "*k_proj*", "*.1.mlp.fc_out.weight", "*.2.ln_1.bias", "lm_head.weight"};
  recipe.tuning.unfreeze = {"*.h.0.mlp.fc_in.bias"};
}

void only_the_end(Recipe& recipe) {
  recipe.tuning.freeze = {"*"};
  recipe.tuning.unfreeze = {"*layers.2.mlp*", "*.norm.*"};
}

void lora(Recipe& recipe) {
  recipe.tuning.lora = {.rank = 3, .alpha = 5, .dropout = 0.2};
  recipe.tuning.dropout = 0.1;
}

void lora_beside_others(Recipe& recipe) {
  recipe.tuning.lora = {.rank = 2, .alpha = 2, .targets = {"c_attn", "mlp.c_proj", "lm_head"}};
  recipe.tuning.unfreeze = {"*ln_2*", "*wpe*"};
}

void quantised(Recipe& recipe) {
  Architecture& model = recipe.architecture;
  model.hidden = 64;
  model.head_size = 64;
  model.mlp = 256;
  model.init_std = 0.1;
  recipe.tuning.lora = {.rank = 2, .alpha = 1, .base = BaseStorage::nf4};
}

template <PreferenceLoss loss, void (*beside)(Recipe&)>
void pairs(Recipe& recipe) {
  beside(recipe);
  recipe.tuning.preference = {.loss = loss, .beta = 0.5};
}

/// Rows that lie on either side of a tensor rank's end, and none for some ranks.
template <void (*apply)(Recipe&)>
void trained_rows(Recipe& recipe) {
  apply(recipe);
  recipe.tuning.lora->tokens = {{3, 24, 25, 26, 27, 28, 30}};
}

constexpr std::array features{
    Feature{"gptj", "plain", plain},
    Feature{"neox", "dropout", dropout},
    Feature{"neox-serial", "plain", plain},
    Feature{"gpt2", "dropout, tied", dropout},
    Feature{"qwen3", "plain", plain},
    Feature{"gptj", "mixed frozen", mixed_frozen},
    Feature{"llama", "only the end trained", only_the_end},
    Feature{"neox", "LoRA", lora},
    Feature{"llama", "LoRA with no dropout", [](Recipe& recipe) { recipe.tuning.lora = {.rank = 3, .alpha = 5}; }},
    Feature{"gpt2", "LoRA beside other tensors", lora_beside_others},
    Feature{"gptj", "QLoRA", quantised},
    Feature{"qwen3", "DPO", pairs<PreferenceLoss::dpo, plain>},
    Feature{"gpt2", "ORPO, dropout, tied", pairs<PreferenceLoss::orpo, dropout>},
    Feature{"neox", "ORPO with LoRA", pairs<PreferenceLoss::orpo, lora>},
    Feature{"gpt2", "DPO with LoRA beside other tensors", pairs<PreferenceLoss::dpo, lora_beside_others>},
    Feature{"gptj", "DPO with QLoRA", pairs<PreferenceLoss::dpo, quantised>},
    Feature{"gpt2", "LoRA with trained rows, tied", trained_rows<lora>},
    Feature{"gptj", "QLoRA with trained rows", trained_rows<quantised>},
};

void capped(Recipe& recipe) {
  Architecture& model = recipe.architecture;
  model.score_cap = 1.5;
  model.logit_cap = 2;
  model.blocks[0].window = 4;
  model.qkv_bias = model.attention_out_bias = true;
  dropout(recipe);
}

void two_rotaries(Recipe& recipe) {
  recipe.architecture.kv_heads = 1;
  recipe.architecture.head_size = 8;
  for (Rotary& rotary : recipe.architecture.rotaries) rotary.frequencies.push_back(0.3F);
  recipe.architecture.blocks[1] = {.window = 0, .rotary = 0};
}

void two_key_heads(Recipe& recipe) {
  recipe.architecture.kv_heads = 2;
  recipe.architecture.qkv_bias = true;
}

void multipliers(Recipe& recipe) {
  Architecture& model = recipe.architecture;
  model.embedding_scale = 3;
  model.residual_scale = model.logit_scale = 0.4;
  model.mlp_bias = true;
  model.blocks[1].rotary = -1;
}

void norms_by_head(Recipe& recipe) {
  Architecture& model = recipe.architecture;
  model.qk_norm = QkNorm::own_weights;
  model.names.query_norm = "q_norms";
  model.names.key_norm = "k_norms";
  two_key_heads(recipe);
}

template <auto first, auto second>
void both(Recipe& recipe) {
  first(recipe);
  second(recipe);
}

/// What the later families brought. Those with fewer key heads than four share them among tensor ranks.
void long_and_short(Recipe& recipe) {
  Rotary& rotary = recipe.architecture.rotaries.front();
  rotary.attention_factor = 1.2F;
  rotary.longest_short = 4;
  for (const float frequency : rotary.frequencies) rotary.long_frequencies.push_back(frequency / 3);
}

constexpr std::array mechanisms{
    Feature{"gemma2", "soft caps, norms after the sublayers", capped},
    Feature{"gemma3", "rotary settings by block, one normed key head", two_rotaries},
    Feature{"olmo2", "Q and K norms over the whole width", two_key_heads},
    Feature{"granite", "multipliers, a block with no rotation", multipliers},
    Feature{"stablelm", "a norm for each head", norms_by_head},
    Feature{"phi3", "LoRA on a fused gate and shared key heads", both<two_key_heads, lora>},
    Feature{"falcon", "QLoRA on grouped QKV", both<two_key_heads, quantised>},
    Feature{"llama", "longrope, on examples of both lengths", long_and_short},
};

void balanced(Recipe& recipe) {
  recipe.architecture.mixture.router_loss = 0.5;
  recipe.tuning.dropout = 0.1;
}

void beside_a_dense_block(Recipe& recipe) {
  balanced(recipe);
  recipe.architecture.blocks[1].has_experts = false;
  recipe.architecture.mixture.renormalises = true;
}

void quantised_experts(Recipe& recipe) {
  quantised(recipe);
  recipe.architecture.mixture.width = recipe.architecture.mixture.shared_width = 64;
}

constexpr const char* skewed = "every token picks the same experts";

constexpr std::array mixtures{
    Feature{"mixtral", "plain", plain},
    Feature{"qwen2_moe", "auxiliary loss, beside a dense block", beside_a_dense_block},
    Feature{"olmoe", skewed, [](Recipe& recipe) { recipe.tuning.freeze = {"*.gate.weight"}; }},
    Feature{"qwen3_moe", "auxiliary loss, frozen experts",
            [](Recipe& recipe) { balanced(recipe), recipe.tuning.freeze = {"*.[02].mlp.experts.*", "*embed*"}; }},
    Feature{"qwen2_moe", "LoRA", [](Recipe& recipe) { recipe.tuning.lora = {.rank = 3, .alpha = 5}; }},
    Feature{"olmoe", "only the last experts trained",
            [](Recipe& recipe) { recipe.tuning = {.freeze = {"*"}, .unfreeze = {"*.2.mlp.experts.down_proj"}}; }},
    Feature{"qwen2_moe", "QLoRA", quantised_experts},
    Feature{"mixtral", "DPO, auxiliary loss", pairs<PreferenceLoss::dpo, balanced>},
    Feature{"qwen2_moe", "ORPO with QLoRA", pairs<PreferenceLoss::orpo, quantised_experts>},
};

const Placement zero1{};
const Placement zero2{true, false};
const Placement zero3{true, true};
constexpr UnitSize sublayer{UnitSize::Kind::sublayer};
constexpr UnitSize two_blocks{UnitSize::Kind::parameters, 5000};

/// Meshes are pipeline, replica, shard, tensor.
std::vector<Layout> data_parallel_layouts() {
  std::vector<Layout> layouts;
  for (const int ranks : {1, 2, 3, 8}) {
    std::vector<std::pair<Axes, Placement>> shardings{{{1, ranks}, zero1}};
    for (const Placement& placement : {zero1, zero2, zero3}) shardings.push_back({{1, 1, ranks}, placement});
    if (ranks == 8) shardings.insert(shardings.end(), {{{1, 2, 4}, zero3}, {{1, 4, 2}, zero1}, {{1, 2, 4}, zero2}});
    for (const auto& [mesh, placement] : shardings) {
      for (const Recompute recompute : {Recompute::none, Recompute::light, Recompute::full}) {
        for (const int micro_batch_size : {1, 3}) {
          const size_t count = layouts.size();
          layouts.push_back({.mesh = mesh,
                             .placement = placement,
                             .unit = count % 5 == 1   ? sublayer
                                     : count % 5 == 3 ? two_blocks
                                                      : UnitSize{},
                             .recompute = recompute,
                             .recomputed_blocks = count % 7 == 0 ? 2 : 3,
                             .micro_batch_size = micro_batch_size,
                             .wave = recompute == Recompute::full ? 3 : 1,
                             .logit_bytes = count % 2 == 0 ? 1024 : 1 << 20});
        }
      }
    }
  }
  return layouts;
}

std::vector<Layout> model_parallel_layouts() {
  constexpr auto alternating = PipelineSchedule::one_forward_one_backward;
  return {
      {.mesh = {1, 1, 1, 2}, .micro_batch_size = 3, .piece_tokens = 8},
      {.mesh = {1, 1, 1, 4}, .unit = sublayer, .recompute = Recompute::light, .logit_bytes = 1024, .piece_tokens = 5},
      {.mesh = {1, 1, 3, 2}, .placement = zero3, .recompute = Recompute::full, .wave = 2},
      {.mesh = {2}},
      {.mesh = {2, 2}, .recompute = Recompute::light, .schedule = alternating},
      {.mesh = {3, 1, 2}, .placement = zero2, .unit = sublayer},
      {.mesh = {4}, .recompute = Recompute::full, .micro_batch_size = 2},
      {.mesh = {4, 1, 2}, .placement = zero3, .unit = two_blocks, .schedule = alternating},
      {.mesh = {2, 1, 2, 2}, .placement = zero1},
      {.mesh = {2, 1, 2, 2}, .placement = zero3, .recompute = Recompute::full, .piece_tokens = 6},
  };
}

/// The fifth number of a mesh is the context degree.
std::vector<Layout> long_sequence_layouts() {
  constexpr auto full = Recompute::full;
  const Placement offloaded{true, true, DType::fp32, Offload::all};
  return {
      {.mesh = {1, 2, 1, 1, 2}, .micro_batch_size = 3, .head_group_rows = 1},
      {.mesh = {1, 1, 4, 1, 4}, .placement = zero3, .recompute = Recompute::light, .logit_bytes = 1024},
      {.mesh = {1, 2, 2, 1, 2}, .placement = zero2, .recompute = full, .wave = 2, .mlp_chunk = 3},
      {.mesh = {1, 1, 2, 2, 2}, .recompute = full, .micro_batch_size = 3, .piece_tokens = 3, .mlp_chunk = 8},
      {.mesh = {2, 1, 2, 2, 2}, .placement = offloaded, .recompute = full},
      {.recompute = full, .recomputed_blocks = 2, .micro_batch_size = 3, .mlp_chunk = 5},
      {.mesh = {2}, .placement = offloaded, .unit = sublayer, .recompute = full, .mlp_chunk = 4},
  };
}

/// The last two numbers of a mesh are context and expert.
std::vector<Layout> expert_layouts() {
  constexpr Placement on_host{.shard_gradients = true, .shard_weights = true, .offload = Offload::all};
  return {
      {.recompute = Recompute::full},
      {.mesh = {1, 1, 2}, .placement = zero3, .micro_batch_size = 2, .wave = 2},
      {.mesh = {1, 1, 1, 2}, .micro_batch_size = 3, .piece_tokens = 8},
      {.mesh = {1, 2, 1, 1, 1, 2}, .micro_batch_size = 4},
      {.mesh = {1, 1, 3, 1, 1, 3}, .placement = zero3, .unit = sublayer, .recompute = Recompute::light},
      {.mesh = {1, 1, 4, 1, 1, 2}, .placement = on_host, .recompute = Recompute::full, .wave = 2},
      {.mesh = {1, 2, 4, 1, 1, 2}, .placement = zero2},
      {.mesh = {1, 3, 2, 1, 1, 3}, .placement = {.offload = Offload::optimizer}},
      {.mesh = {1, 1, 8, 1, 1, 8}, .placement = zero1, .unit = two_blocks},
      {.mesh = {2, 1, 4, 1, 1, 2}, .placement = zero2},
      {.mesh = {2, 1, 2, 2, 1, 2}, .placement = zero3, .recompute = Recompute::full, .piece_tokens = 6},
      {.mesh = {1, 1, 2, 1, 2}, .recompute = Recompute::full, .mlp_chunk = 4},
      {.mesh = {1, 1, 4, 1, 2, 4}, .placement = zero3, .micro_batch_size = 2},
      {.mesh = {1, 1, 4, 2, 2, 2}, .placement = zero2},
  };
}

std::string describe(const Layout& layout) {
  const Axes& mesh = layout.mesh;
  return std::format(
      "pipeline {} replica {} shard {} tensor {} context {}, sharded gradients {} weights {}, unit {}, recompute {}, "
      "micro-batch {}",
      mesh.pipeline, mesh.replica, mesh.shard, mesh.tensor, mesh.context, layout.placement.shard_gradients,
      layout.placement.shard_weights, static_cast<int>(layout.unit.kind), static_cast<int>(layout.recompute),
      layout.micro_batch_size);
}

Recipe recipe_for(const Feature& feature) {
  Recipe recipe = test::small_recipe(feature.family);
  feature.apply(recipe);
  return recipe;
}

/// Skips a layout that needs more ranks than the job has, or that cannot split the heads.
void check_layout(const Recipe& recipe, const Layout& layout, Pacing pacing, double tolerance = 1e-4,
                  const test::Drill& drill = {}) {
  if (!recipe.architecture.splits_heads(layout.mesh.tensor)) return;
  const std::optional<Ranks> ranks = test::first_ranks(layout.mesh.ranks());
  if (!ranks) return;
  const test::Outcome found = test::run_on_layout(recipe, layout, *ranks, pacing, drill);
  if (!ranks->leads()) return;

  const test::Outcome expected =
      test::run_on_layout(recipe, {.micro_batch_size = recipe.batch_size}, {}, Pacing::threads, drill);
  const auto [gradient_error, gradient] = test::worst_difference(found.gradients, expected.gradients);
  const auto [weight_error, weight] = test::worst_difference(found.weights, expected.weights);
  CAPTURE(describe(layout), pacing, gradient, weight);
  CHECK(gradient_error < tolerance);
  CHECK(weight_error < tolerance);
  for (size_t step = 0; step < expected.losses.size(); ++step) {
    CHECK(std::abs(found.losses[step] - expected.losses[step]) <= tolerance * expected.losses[step]);
    CHECK(std::abs(found.norms[step] - expected.norms[step]) <= tolerance * expected.norms[step]);
  }
}

/// Every layout that splits the model, and a sample of the others, with each way of clipping and of offloading.
std::vector<Layout> private_layouts() {
  std::vector<Layout> layouts = model_parallel_layouts();
  const std::vector<Layout> others = data_parallel_layouts();
  for (size_t i = 0; i < others.size(); i += 7) layouts.push_back(others[i]);
  for (size_t i = 0; i < layouts.size(); ++i) {
    layouts[i].clipping_tile = std::array{4, 16, 128}[i % 3];
    layouts[i].clipping_tiles = i % 2 == 0 ? 3 : 64;
    if (layouts[i].mesh.pipeline > 1) layouts[i].wave = 1 + static_cast<int>(i % 3);
    layouts[i].placement.offload = std::array{Offload::none, Offload::all, Offload::none, Offload::optimizer}[i % 4];
  }
  return layouts;
}

/// Takes each record's gradient from a step without privacy, and clips and sums them in fp64.
std::map<std::string, std::vector<float>> one_record_at_a_time(Recipe recipe, std::span<const Sequence> records) {
  const double clip_norm = std::exchange(recipe.privacy, {})->clip_norm;
  recipe.clip_norm = 0;
  std::map<std::string, std::vector<double>> sums;
  int clipped = 0;
  for (const Sequence& record : records) {
    const test::Outcome alone = test::run_on_layout(recipe, {}, {}, Pacing::hold_all, {.steps = {{record}}});
    double square = 0;
    for (const auto& [name, values] : alone.gradients) {
      for (const double value : values) square += value * value;
    }
    const double factor = std::min(1.0, clip_norm / std::sqrt(square));
    clipped += factor < 1 ? 1 : 0;
    for (const auto& [name, values] : alone.gradients) {
      sums[name].resize(values.size());
      for (size_t i = 0; i < values.size(); ++i)
        sums[name][i] += values[i] * factor / static_cast<double>(recipe.batch_size);
    }
  }
  CHECK(clipped > 0);
  std::map<std::string, std::vector<float>> rounded;
  for (const auto& [name, values] : sums) rounded[name].assign(values.begin(), values.end());
  return rounded;
}

/// Ends a case whose table has rows of up to eight ranks, so that it does not pass for those that were left out.
void skip_without_all_ranks() {
  if (test::world().size() < 8) SKIP("the layouts of more than " << test::world().size() << " ranks did not run");
}

/// Flash attention's backward pass adds in no fixed order, so a GPU repeats nothing bit for bit.
const bool on_gpu = test::wants_gpu();

constexpr std::array pacings{Pacing::threads, Pacing::hold_all, Pacing::hold_compute};

}  // namespace

TEST_CASE("every sharding, recomputation and micro-batch size reproduces one rank") {
  size_t turn = 0;
  for (const Layout& layout : data_parallel_layouts()) {
    // Three features a layout, in rotation, which gives every sharding every feature.
    for (const Pacing pacing : pacings) {
      const Feature& feature = features[turn++ % features.size()];
      CAPTURE(feature.family, feature.name);
      check_layout(recipe_for(feature), layout, pacing);
    }
  }
  skip_without_all_ranks();
}

TEST_CASE("tensor and pipeline parallelism reproduce one rank") {
  size_t turn = 0;
  for (const Layout& layout : model_parallel_layouts()) {
    for (const Feature& feature : features) {
      CAPTURE(feature.family, feature.name);
      check_layout(recipe_for(feature), layout, pacings[turn++ % pacings.size()]);
    }
  }
  skip_without_all_ranks();
}

TEST_CASE("each mechanism of the later families reproduces one rank", "[families]") {
  std::vector<Layout> layouts = model_parallel_layouts();
  layouts.push_back({.mesh = {1, 1, 2}, .placement = zero3, .recompute = Recompute::full, .wave = 2});
  size_t turn = 0;
  for (const Feature& feature : mechanisms) {
    CAPTURE(feature.family, feature.name);
    for (const Layout& layout : layouts) check_layout(recipe_for(feature), layout, pacings[turn++ % pacings.size()]);
    Recipe recipe = recipe_for(feature);
    recipe.privacy = {.noise_multiplier = 0.01, .clip_norm = 2};
    for (const Clipping clipping : {Clipping::defer, Clipping::keep})
      check_layout(recipe, {.mesh = {1, 1, 1, 4}, .micro_batch_size = 3, .clipping = clipping}, Pacing::hold_all);
  }
  skip_without_all_ranks();
}

TEST_CASE("split sequences and chunked MLPs reproduce one rank", "[context]") {
  for (size_t row = 0; const Layout& layout : long_sequence_layouts()) {
    size_t turn = row++;  // Half of the features a layout, in rotation.
    for (const auto list : {std::span<const Feature>(features), std::span<const Feature>(mechanisms)}) {
      for (const Feature& feature : list) {
        if (++turn % 2 == 0) continue;
        CAPTURE(feature.family, feature.name, layout.mlp_chunk);
        check_layout(recipe_for(feature), layout, pacings[turn % pacings.size()]);
      }
    }
  }
  skip_without_all_ranks();
}

TEST_CASE("private steps on split sequences and chunked MLPs reproduce one rank", "[context]") {
  size_t turn = 0;
  for (Layout layout : long_sequence_layouts()) {
    for (const Clipping clipping : {Clipping::defer, Clipping::keep}) {
      layout.clipping = clipping;
      layout.clipping_tile = 4;
      for (const Feature& feature : {features[3], features[turn % features.size()], features[7]}) {
        Recipe recipe = recipe_for(feature);
        recipe.privacy = {.noise_multiplier = 0.01, .clip_norm = 2};
        CAPTURE(feature.family, feature.name, clipping, layout.mlp_chunk);
        check_layout(recipe, layout, pacings[turn % pacings.size()]);
      }
      ++turn;
    }
  }
  skip_without_all_ranks();
}

TEST_CASE("any degree that divides the query heads reproduces one rank, whatever the key heads", "[context]") {
  size_t turn = 0;
  for (const int kv_heads : {1, 2, 3, 4, 6, 12}) {
    for (const int degree : {2, 3, 4, 6}) {
      Recipe recipe = test::small_recipe("llama");
      Architecture& model = recipe.architecture;
      model.heads = 12;
      model.kv_heads = kv_heads;
      model.blocks[1].window = 3;
      recipe.type = turn % 5 == 4 ? DType::fp16 : DType::fp32;
      if (recipe.type != DType::fp32) model.init_std = 0.1;
      const Layout layout{.mesh = {1, 1, degree, 1, degree},
                          .micro_batch_size = 2,
                          .head_group_rows = std::array{1, 1, 1, 512, 40, 1, 1}[turn % 7]};
      CAPTURE(kv_heads, recipe.type, layout.head_group_rows);
      check_layout(recipe, layout, pacings[turn++ % pacings.size()], recipe.type == DType::fp32 ? 1e-4 : 0.015);
    }
  }
  skip_without_all_ranks();
}

TEST_CASE("mixtures of experts reproduce one rank, however the experts are split") {
  size_t turn = 0;
  for (const Layout& layout : expert_layouts()) {
    for (const Feature& feature : mixtures) {
      CAPTURE(feature.family, feature.name, layout.mesh.expert);
      check_layout(recipe_for(feature), layout, pacings[turn++ % pacings.size()], 1e-4,
                   {.blank_routers = std::string_view(feature.name) == skewed});
    }
  }
  skip_without_all_ranks();
}

TEST_CASE("private sums equal those of one record at a time, on every layout") {
  size_t turn = 0;
  for (const Feature& feature : features) {
    Recipe recipe = recipe_for(feature);
    recipe.tuning.dropout = 0;
    if (recipe.tuning.lora) recipe.tuning.lora->dropout = 0;
    recipe.privacy = {.noise_multiplier = 0, .clip_norm = 2};
    const test::Drill drill{.steps = {test::sequences_for(recipe, 12, 4)}};
    std::map<std::string, std::vector<float>> expected;
    if (test::world().leads()) expected = one_record_at_a_time(recipe, drill.steps[0]);
    for (Layout layout : private_layouts()) {
      // Half of the layouts for each feature, in rotation.
      if (++turn % 2 == 0 || !recipe.architecture.splits_heads(layout.mesh.tensor)) continue;
      layout.clipping = turn % 4 == 1 ? Clipping::defer : Clipping::keep;
      const std::optional<Ranks> ranks = test::first_ranks(layout.mesh.ranks());
      if (!ranks) continue;
      const test::Outcome found = test::run_on_layout(recipe, layout, *ranks, pacings[turn % 3], drill);
      if (!ranks->leads()) continue;
      const auto [error, tensor] = test::worst_difference(found.gradients, expected);
      CAPTURE(feature.family, feature.name, describe(layout), layout.clipping, tensor);
      CHECK(error < 1e-4);
    }
  }
  skip_without_all_ranks();
}

TEST_CASE("private steps, with dropout and noise from one key, reproduce one rank") {
  size_t turn = 0;
  for (Layout layout : private_layouts()) {
    for (const Clipping clipping : {Clipping::defer, Clipping::keep}) {
      // The tied family comes every time, since its norm joins the first stage with the last.
      for (const Feature& feature : {features[3], features[turn++ % features.size()]}) {
        Recipe recipe = recipe_for(feature);
        recipe.privacy = {.noise_multiplier = 0.01, .clip_norm = 2};
        layout.clipping = clipping;
        CAPTURE(feature.family, feature.name, clipping);
        check_layout(recipe, layout, pacings[turn % pacings.size()]);
      }
    }
  }
  skip_without_all_ranks();
}

TEST_CASE("16-bit types and reductions reproduce one rank, within their rounding") {
  for (const DType type : {DType::bf16, DType::fp16}) {
    for (const Axes mesh : {Axes{1, 2}, Axes{1, 1, 2}, Axes{1, 2, 3}, Axes{2, 1, 2, 2}}) {
      Recipe recipe = test::small_recipe("llama");
      recipe.architecture.tied = true;
      recipe.architecture.init_std = 0.1;  // larger weights would amplify the rounding
      CAPTURE(type);
      if (type == DType::bf16)
        check_layout(recipe, {.mesh = mesh, .placement = {true, true, type}}, Pacing::hold_compute, 0.05);
      recipe.type = type;
      check_layout(recipe, {.mesh = mesh, .placement = {false, false, type}}, Pacing::hold_all,
                   type == DType::bf16 ? 0.12 : 0.015);
    }
  }
  skip_without_all_ranks();
}

TEST_CASE("offloading, to host memory or disk, changes no bit") {
  const test::ScratchFolder folder;
  const Ranks& world = test::world();
  for (const Axes mesh : {Axes{}, Axes{1, 1, 2}, Axes{1, 2, 3}, Axes{2, 1, 2, 2}}) {
    if (mesh.ranks() > world.size()) continue;
    size_t turn = mesh.ranks();
    const Ranks ranks = world.split(world.rank() < mesh.ranks() ? 0 : 1, world.rank());
    for (const Feature& feature :
         world.rank() < mesh.ranks() ? std::span<const Feature>(features) : std::span<const Feature>{}) {
      Recipe recipe = recipe_for(feature);
      recipe.optimizer = {.weight_decay = 0.1, .state = turn % 6 == 1 ? StateType::bf16 : StateType::fp32};
      recipe.type = std::array{DType::fp32, DType::bf16, DType::fp16}[turn++ % 3];
      Layout layout{.mesh = mesh, .placement = zero3, .recompute = Recompute::full, .wave = mesh.pipeline > 1 ? 1 : 2};
      if (turn % 4 == 0) layout.placement = zero1;
      const test::Outcome resident = test::run_on_layout(recipe, layout, ranks);
      for (const Pacing pacing : pacings) {
        const bool all = layout.placement.shard_weights && pacing != pacings[turn % 3];
        layout.placement.offload = all ? Offload::all : Offload::optimizer;
        layout.placement.offloaded_units = pacing == Pacing::hold_all && turn % 2 == 0 ? 2 : 99;
        layout.placement.offload_folder = turn % 5 < 2 ? std::optional(folder.path().string()) : std::nullopt;
        const test::Outcome offloaded = test::run_on_layout(recipe, layout, ranks, pacing);
        if (!ranks.leads()) continue;
        CAPTURE(feature.family, feature.name, describe(layout), pacing, recipe.type, all);
        CHECK(test::worst_difference(offloaded.weights, resident.weights).first <= (on_gpu ? 0.1 : 0));
        CHECK(std::abs(offloaded.losses.back() - resident.losses.back()) <= (on_gpu ? 0.02 : 0));
      }
    }
  }
  CHECK(fs::is_empty(folder.path()));
  skip_without_all_ranks();
}

TEST_CASE("long sequences, whose sums take two stages or GEMMs of their own, give what short micro-batches do") {
  for (const Feature& feature : {features[1], features[3], features[4], features[8]}) {
    CAPTURE(feature.family, feature.name);
    Recipe recipe = recipe_for(feature);
    recipe.tuning.dropout = 0;
    recipe.architecture.context = 600;
    recipe.sequence_length = 150;
    check_layout(recipe, {.logit_bytes = 16 << 10}, Pacing::hold_all);
    if (!test::world().leads()) continue;

    recipe.sequence_length = 600;
    recipe.privacy = {.noise_multiplier = 0, .clip_norm = 0.1};
    const test::Drill drill{.steps = {test::sequences_for(recipe, 4, 4)}};
    const auto expected = one_record_at_a_time(recipe, drill.steps[0]);
    for (const Clipping clipping : {Clipping::defer, Clipping::keep}) {
      const Layout layout{.micro_batch_size = 4, .clipping = clipping};
      const test::Outcome found = test::run_on_layout(recipe, layout, {}, Pacing::hold_all, drill);
      CHECK(test::worst_difference(found.gradients, expected).first < 1e-4);
    }
  }
}

TEST_CASE("with batched GEMMs, a private step's launches do not grow with its records") {
  if (!test::world().leads() || on_gpu) return;
  static std::atomic<int> launches;
  Backend counting = backend_of(DeviceKind::cpu);
  counting.fused = [](const Op& op, void* /*stream*/) { ++launches, cpu::drivers().run(op); };
  counting.gemm = [](const Gemm& gemm) { ++launches, cpu::multiply(gemm); };
  counting.batched_gemm = [](const BatchedGemm& batch) { ++launches, test::multiply_batch(batch); };
  for (const Feature& feature : {features[0], features[3], features[8], features[9]}) {
    Recipe recipe = recipe_for(feature);
    recipe.architecture.mlp = 40;  // so that rows are aligned
    recipe.privacy = {.noise_multiplier = 0, .clip_norm = 2};
    for (const Clipping clipping : {Clipping::defer, Clipping::keep}) {
      std::vector<int> counts;
      for (const int64_t records : {6, 48}) {
        recipe.batch_size = records;
        const Layout layout{
            .micro_batch_size = records, .clipping = clipping, .clipping_tile = 8, .clipping_tiles = 512};
        test::Drill drill{.steps = {test::sequences_for(recipe, records, 4)}};
        const test::Outcome plain = test::run_on_layout(recipe, layout, {}, Pacing::hold_all, drill);
        drill.backend = counting;
        launches = 0;
        const test::Outcome batched = test::run_on_layout(recipe, layout, {}, Pacing::hold_all, drill);
        counts.push_back(launches);
        CHECK(test::worst_difference(batched.gradients, plain.gradients).first < 1e-5);
      }
      CAPTURE(feature.family, feature.name, clipping);
      CHECK(counts[1] == counts[0]);
    }
  }
}

TEST_CASE("recomputation changes no bit") {
  if (!test::world().leads() || on_gpu) return;
  for (const Feature& feature : features) {
    const test::Outcome kept = test::run_on_layout(recipe_for(feature), {}, {});
    for (const Recompute recompute : {Recompute::light, Recompute::full}) {
      CAPTURE(feature.family, feature.name, recompute);
      CHECK(test::run_on_layout(recipe_for(feature), {.recompute = recompute}, {}).gradients == kept.gradients);
    }
  }
}

}  // namespace trainer
