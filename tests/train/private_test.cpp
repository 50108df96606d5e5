// What the guarantee of DP-SGD rests on: one record's influence, and the noise.

#include <sodium.h>

#include <catch2/catch_test_macros.hpp>
#include <numbers>

#include "privacy/clipper.h"
#include "support/devices.h"
#include "train/trial.h"

namespace trainer {
namespace {

std::vector<double> flattened(const test::Outcome& outcome) {
  std::vector<double> all;
  for (const auto& [name, values] : outcome.gradients) all.insert(all.end(), values.begin(), values.end());
  return all;
}

double distance(const std::vector<double>& a, const std::vector<double>& b) {
  double square = 0;
  for (size_t i = 0; i < a.size(); ++i) square += (a[i] - b[i]) * (a[i] - b[i]);
  return std::sqrt(square);
}

/// The mean of a[i] * b[i + lag], in its standard errors for independent standard normal values.
double correlation(const std::vector<double>& a, const std::vector<double>& b, size_t lag = 0) {
  double sum = 0;
  for (size_t i = 0; i + lag < a.size(); ++i) sum += a[i] * b[i + lag];
  return std::abs(sum) / std::sqrt(static_cast<double>(a.size() - lag));
}

std::vector<Layout> some_layouts() {
  return {{.micro_batch_size = 7, .clipping_tile = 32},
          {.mesh = {1, 2}, .clipping = Clipping::keep},
          {.mesh = {1, 1, 3}, .placement = {true, true, DType::fp32, Offload::all}, .micro_batch_size = 2},
          {.mesh = {2, 1, 2, 2}, .placement = {true, false}, .micro_batch_size = 2, .wave = 2, .piece_tokens = 8},
          {.mesh = {2, 2, 1, 2}, .micro_batch_size = 2, .clipping = Clipping::keep}};
}

/// From libsodium's key stream, in fp64.
double expected_noise(const SecretKey& key, std::array<uint32_t, 3> nonce, int64_t element) {
  std::array<uint32_t, 16> block{};
  auto* bytes = reinterpret_cast<unsigned char*>(block.data());
  crypto_stream_chacha20_ietf_xor_ic(bytes, bytes, sizeof block, reinterpret_cast<const unsigned char*>(nonce.data()),
                                     element / 512 * 64 + element % 64,
                                     reinterpret_cast<const unsigned char*>(key.data()));
  const int64_t line = element / 64 % 8;
  const auto part = [&](int word) { return (block[line / 2 * 4 + word] >> 9) * 0x1p-23; };
  const double radius = std::sqrt(-2 * std::log(part(0) + 0x1p-23 * (part(1) + 0x1p-23 * (part(2) + 0x1p-24))));
  const double angle = std::numbers::pi * (2 * part(3) - 1);
  return radius * (line % 2 == 0 ? std::sin(angle) : std::cos(angle));
}

}  // namespace

TEST_CASE("adding any record moves the sum by at most the clip norm") {
  constexpr double clip_norm = 0.5;
  constexpr int32_t poison = 52;
  for (const Layout& layout : some_layouts()) {
    const std::optional<Ranks> ranks = test::first_ranks(layout.mesh.ranks());
    for (const DType type : {DType::fp32, layout.clipping == Clipping::keep ? DType::fp16 : DType::bf16}) {
      if (!ranks) continue;
      Recipe recipe = test::small_recipe(layout.mesh.pipeline > 1 ? "neox" : "gptj");
      recipe.privacy = {.noise_multiplier = 0, .clip_norm = clip_norm};
      recipe.type = type;
      std::vector<Sequence> records = test::sequences_for(recipe, 7, 9);
      for (Sequence& record : records) std::ranges::replace(record.tokens, poison, 1);
      const auto sum_of = [&](const std::vector<Sequence>& step) {
        std::vector<double> sum = flattened(test::run_on_layout(recipe, layout, *ranks, Pacing::hold_compute,
                                                                {.steps = {step}, .poisoned_token = poison}));
        for (double& value : sum) value *= static_cast<double>(recipe.batch_size);
        return sum;
      };
      const std::vector<double> without = sum_of(records);
      const std::array added{std::pair{Sequence{{3, 3, 3, 3}, {3, 3, 3, 3}, {0}}, clip_norm},
                             std::pair{Sequence{{7}, {9}, {0}}, clip_norm},
                             std::pair{Sequence{{4, 5}, {-1, -1}, {0}}, 0.0},
                             std::pair{Sequence{{4, poison, 5}, {poison, 5, 6}, {0}}, 0.0}};
      for (int i = 0; i < std::ssize(added); ++i) {
        std::vector<Sequence> with = records;
        with.insert(with.begin() + i, added[i].first);
        const double moved = distance(sum_of(with), without);
        CAPTURE(layout.mesh.ranks(), type, i, moved);
        if (ranks->leads()) CHECK(std::abs(moved - added[i].second) < clip_norm * (type == DType::fp32 ? 1e-4 : 0.03));
      }
    }
  }
}

TEST_CASE("rounding scaled operands to bf16 keeps a record within the clip norm, even if its tokens cancel") {
  if (!test::world().leads()) return;
  const auto device = test::device(1, Pacing::threads);
  const Kernels kernels(*device);
  Recipe recipe = test::small_recipe("gptj");
  recipe.tuning = {.freeze = {"*"}, .unfreeze = {"lm_head.weight"}};
  const RankPlan rank_plan(recipe, {}, 0);
  const ClippingPlan plan(rank_plan.decoder, rank_plan.units, rank_plan.layers, Clipping::defer, DType::bf16);
  const int param = rank_plan.units.back().parts[Part::trained].members.front().param;
  const Mesh mesh = open_mesh({}, {}, device->kind());
  Arena arena(*device);
  const ArenaPlan slots{{{4096, {}, 0}, {4096, {}, 4096}, {4096, {}, 8192}, {4096, {}, 12288}}, 16384};
  arena.reserve(slots.bytes);
  const Buffer memory = device->allocate(4096, Tier::device);
  std::vector<int32_t> words(batch_words(2));
  const Sequence record{{1, 2}, {2, 3}, {0}};
  const Batch batch = pack_batch({&record, 1}, 0, 2, {}, {words.data(), reinterpret_cast<int32_t*>(memory.get())});
  device->compute().copy(memory.get(), words.data(), 4 * std::ssize(words));
  const Tensor left = Tensor::dense(memory.get() + 1024, DType::bf16, 2, 1);
  const Tensor right = Tensor::dense(memory.get() + 2048, DType::bf16, 2, 1);
  ParamViews views{.gradients =
                       std::vector(plan.parameters.size(), Tensor::dense(memory.get() + 3072, DType::fp32, 1, 1))};

  // The gradient is 1 * (1 + 2^-7) - 1 * 1, a single step of bf16, which scaling may round to nothing or to twice
  // itself.
  const std::array<uint16_t, 4> bits{0x3F80, 0xBF80, 0x3F81, 0x3F80};
  for (int i = 1; i < 64; ++i) {
    const double clip_norm = 0x1p-8 * i / 64;
    device->compute().copy(left.data, &bits[0], 4);
    device->compute().copy(right.data, &bits[2], 4);
    arena.replay(slots);
    Clipper clipper({plan, kernels, arena, {2, 2, 1}, 0}, {&batch, 1}, clip_norm, 1, *device, mesh);
    ClippingSink& sink = clipper.sink(0);
    sink.cover(batch.records);
    sink.add(param, GradientSink::Outer{left, right});
    sink.take_norms(plan.head);
    clipper.choose_factors();
    views.written.assign(plan.parameters.size(), false);
    sink.apply(plan.head, {}, clipper.factors(0), views);
    float gradient = NAN;
    device->compute().copy(&gradient, views.gradients[param].data, 4);
    device->compute().synchronize();
    CHECK(std::abs(gradient) <= clip_norm);
  }
}

TEST_CASE("noise is libsodium's ChaCha20 stream, made Gaussian, wherever a slice begins") {
  if (!test::world().leads()) return;
  const auto device = test::device(2, Pacing::threads);
  const Kernels kernels(*device);
  const SecretKey key{11, 22, 33, 44, 55, 66, 77, 0xFEDCBA98};
  const Noise noise(key, 3, *device, kernels);
  for (const Range elements :
       {Range{0, 512}, Range{5, 9}, Range{500, 300'001}, Range{0, 1100}.shifted(5'000'000'000)}) {
    const Buffer memory = device->allocate(4 * elements.size(), Tier::device);
    std::vector<float> values(elements.size(), 1);
    const Tensor gradient = Tensor::dense(memory.get(), DType::fp32, 1, elements.size());
    device->compute().copy(gradient.data, values.data(), gradient.bytes());
    noise.add({.param = 6, .elements = elements, .gradient = gradient}, (int64_t{2} << 32) + 9);
    device->compute().copy(values.data(), gradient.data, gradient.bytes());
    device->compute().synchronize();
    double worst = 0;
    std::array<double, 2> beyond{};
    for (int64_t i = 0; i < elements.size(); ++i) {
      const double found = (values[i] - 1) / 3;
      worst = std::max(worst, std::abs(found - expected_noise(key, {6, 9, 2}, elements.begin + i)));
      beyond[0] += std::abs(found) > 1 ? 1 : 0;
      beyond[1] += std::abs(found) > 3 ? 1 : 0;
    }
    CHECK(worst < 1e-4);
    const auto count = static_cast<double>(elements.size());
    CHECK(std::abs(beyond[0] - count * std::erfc(1 / std::numbers::sqrt2)) < 2 * std::sqrt(count));
    CHECK(std::abs(beyond[1] - count * std::erfc(3 / std::numbers::sqrt2)) < 0.2 * std::sqrt(count) + 1);
  }
  CHECK(noise.dropout(1).bits(0) != noise.dropout(2).bits(0));
  CHECK(noise.dropout(1).bits(0) != Noise({}, 3, *device, kernels).dropout(1).bits(0));
}

// The keys come from the operating system, so each bound is six standard errors.
TEST_CASE("an empty step gives every element noise of the right variance, unrelated to all other noise") {
  for (const Layout& layout : some_layouts()) {
    const std::optional<Ranks> ranks = test::first_ranks(layout.mesh.ranks());
    if (!ranks) continue;
    Recipe recipe = test::small_recipe("gpt2");
    recipe.privacy = {.noise_multiplier = 1.5, .clip_norm = 0.2};
    const auto noise_after = [&](size_t steps, std::optional<SecretKey> secret) {
      const test::Drill drill{std::vector<std::vector<Sequence>>(steps), secret};
      std::vector<double> noise = flattened(test::run_on_layout(recipe, layout, *ranks, Pacing::threads, drill));
      for (double& value : noise) value /= 1.5 * 0.2 / static_cast<double>(recipe.batch_size);
      return noise;
    };
    const std::vector<double> fresh = noise_after(1, {});
    const std::vector<double> restarted = noise_after(1, {});
    const std::vector<double> first = noise_after(1, SecretKey{5});
    std::vector<double> second = noise_after(2, SecretKey{5});
    if (!ranks->leads()) continue;
    for (size_t i = 0; i < second.size(); ++i) second[i] -= recipe.optimizer.momentum * first[i];

    CAPTURE(layout.mesh.ranks());
    const double root = std::sqrt(static_cast<double>(fresh.size()));
    for (const auto& noise : {fresh, second})
      CHECK(std::abs(correlation(noise, noise) - root) < 6 * std::numbers::sqrt2);
    CHECK(std::ranges::count(first, 0.0) == 0);
    CHECK(correlation(fresh, restarted) < 6);
    CHECK(correlation(first, second) < 6);
    // Shards or tensors that drew the same stream would show at some distance.
    double worst = 0;
    for (size_t lag = 8; lag < first.size() / 2; lag += 8) worst = std::max(worst, correlation(first, first, lag));
    CHECK(worst < 6);
  }
}

TEST_CASE("all ranks share one key, and it is new each time") {
  const SecretKey key = agree_on_secret(test::world());
  CHECK(agree_on_secret(test::world()) != key);
  const std::string own(reinterpret_cast<const char*>(key.data()), sizeof key);
  CHECK(test::world().broadcast(own) == own);
}

}  // namespace trainer
