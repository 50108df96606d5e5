// Replay and the self-tests of fast paths. On the CPU a capture keeps the works with their operands, as a graph does.

#include "engine/fast_paths.h"

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <future>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/loading.h"
#include "generate/continuation.h"
#include "kernels/cpu/backend.h"
#include "support/devices.h"
#include "train/trial.h"

namespace trainer {
namespace {

const bool on_gpu = test::wants_gpu();

/// An engine whose compute stream replays, if `most_kernels` allows it any.
struct Rig {
  Rig(const Recipe& recipe, const Layout& layout, const Ranks& ranks, int64_t most_kernels, Pacing pacing)
      : device(test::device(1, pacing)) {
    const Backend backend = backend_of(device->kind());
    device->reserve_temporaries(2 * temporary_bytes(backend, attention_shape(recipe, layout)));
    auto front = std::make_unique<Replayer>(device->compute(), [](const std::string& why) { FAIL(why); }, most_kernels);
    replayer = front.get();
    counts = &front->counts();
    device->interpose(Lane::compute, std::move(front));
    engine.emplace(RankPlan(recipe, layout, ranks.rank()), *device, open_mesh(ranks, layout.mesh, device->kind()),
                   Kernels(*device));
    load_weights(engine->store(), engine->rank_plan().decoder.parameters, random_source(recipe.seed), *device,
                 engine->kernels(), ranks);
  }

  /// The tokens are new in every step. So are the number of targets, and the first boundary of each sequence.
  void queue(int64_t step) {
    const Recipe& recipe = engine->rank_plan().recipe;
    std::vector<Sequence> sequences = test::sequences_for(recipe, recipe.batch_size, step);
    for (Sequence& sequence : sequences) {
      sequence.tokens.resize(recipe.sequence_length, 1);
      sequence.targets.resize(recipe.sequence_length, 2);
      sequence.starts = {0, step % 4 == 3 ? 2 : 1, 4};
    }
    engine->train(sequences, step, step < 4 ? 0.1 : 0.05);
  }

  /// Each step's loss and gradient norm.
  std::vector<double> train(int64_t steps) {
    std::vector<double> figures;
    for (int64_t step = 0; step < steps; ++step) {
      queue(step);
      const StepResult result = engine->finish();
      figures.insert(figures.end(), {result.state.loss_sum, result.state.gradient_norm});
    }
    return figures;
  }

  std::unique_ptr<Device> device;
  Replayer* replayer;
  const Replayer::Counts* counts;
  std::optional<Engine> engine;
};

/// Returns the counts of the run with replay.
Replayer::Counts check_replay(const Recipe& recipe, const Layout& layout, const Ranks& ranks, int64_t most = 32768) {
  const std::vector<double> expected = Rig(recipe, layout, ranks, 0, Pacing::threads).train(7);
  Rig rig(recipe, layout, ranks, most, Pacing::hold_compute);
  const std::vector<double> found = rig.train(7);
  for (size_t i = 0; i < found.size(); ++i) CHECK(std::abs(found[i] / expected[i] - 1) <= (on_gpu ? 1e-3 : 0));
  return *rig.counts;
}

constexpr AttentionShape shape{DType::bf16, 2, 24, 4, 2, 8};

using enum AttentionBackend::State;

/// The CPU's back end, with a kernel in front that has yet to pass its self-test.
Backend with_candidate(AttentionBackend candidate) {
  Backend backend = backend_of(DeviceKind::cpu);
  candidate.name = "a planted kernel";
  candidate.state = untested;
  backend.attention = {candidate, backend.attention.front()};
  return backend;
}

/// Keeps the warnings about planted faults out of the test's output, where they would read as real ones.
struct Silence {
  Silence() { log::set_level(log::Level::error); }
  Silence(const Silence&) = delete;
  Silence& operator=(const Silence&) = delete;
  ~Silence() { log::set_level(log::Level::info); }
};

void forgets_a_row(const AttentionBackward& work) {
  cpu::attend_backward(work);
  cpu::drivers().run(op::Combine{.out = work.d_k.row_range({5, 6})});
}

void refuses(const Attention& /*work*/) { throw Error("no plan\nand a backtrace"); }

/// Captures in the way that is set.
struct Faulty : Forwarder {
  using Forwarder::Forwarder;
  std::function<void()> capture(const std::vector<std::function<void()>>& works) override {
    if (throws) throw Error("out of memory");
    return works.front();
  }
  bool throws = false;
};

}  // namespace

TEST_CASE("replay changes no bit, while tokens, targets, boundaries and the learning rate change", "[fast-paths]") {
  if (!test::world().leads()) return;
  for (const char* family : {"gptj", "qwen3"}) {
    Recipe recipe = test::small_recipe(family);
    const Replayer::Counts plain = check_replay(recipe, {.micro_batch_size = 4}, {});
    // Six kernels at least, of each of three blocks and two micro-batches, forward and backward, in five steps.
    CHECK(plain.replayed >= 6 * 3 * 2 * 2 * 5);

    const Replayer::Counts bounded = check_replay(recipe, {.recompute = Recompute::full}, {}, 200);
    CHECK(bounded.captured > 0);
    CHECK(bounded.captured <= 200);

    // A mask's key is an operand, and is new in every step.
    recipe.tuning.dropout = 0.2;
    CHECK(check_replay(recipe, {.micro_batch_size = 4}, {}).replayed < plain.replayed);
  }
}

TEST_CASE("new tokens in full sequences launch no block afresh", "[fast-paths]") {
  if (!test::world().leads()) return;
  const auto launched_in_third_step = [](int64_t layers) {
    Recipe recipe = test::small_recipe("gptj");
    recipe.architecture.layers = layers;
    recipe.architecture.blocks.resize(layers);
    recipe.tuning.freeze = {"*.h.*"};  // or their updates would count
    Rig rig(recipe, {.micro_batch_size = 4}, {}, 32768, Pacing::threads);
    rig.train(2);
    const int64_t before = rig.counts->launched;
    rig.queue(2);
    return rig.counts->launched - before;
  };
  CHECK(launched_in_third_step(3) == launched_in_third_step(1));
}

TEST_CASE("replay changes no bit beside collectives and offloading", "[fast-paths]") {
  if (test::world().size() < 2) return;
  const Ranks ranks = test::world().split(test::world().rank() / 2, test::world().rank());
  if (test::world().rank() >= 2) return;
  for (const Layout& layout : {Layout{.mesh = {1, 1, 2}, .placement = {true, true, DType::fp32, Offload::optimizer}},
                               Layout{.mesh = {1, 1, 1, 2}, .micro_batch_size = 4}, Layout{.mesh = {2}}}) {
    CHECK(check_replay(test::small_recipe("gptj"), layout, ranks).replayed > 0);
  }
}

TEST_CASE("a warm step is queued without waiting for the device or asking for memory", "[fast-paths]") {
  if (!test::world().leads()) return;
  Recipe recipe = test::small_recipe("gptj");
  recipe.architecture.head_size = 8;
  recipe.type = DType::fp16;
  Rig rig(recipe, {.micro_batch_size = recipe.batch_size}, {}, 32768, Pacing::threads);
  rig.train(1);
  const int64_t allocations = rig.device->allocations();
  for (int round = 0; round < 2; ++round) rig.train(4);

  std::promise<void> queued;
  bool was_let_go = false;
  rig.device->compute().call([&, done = queued.get_future().share()] {
    was_let_go = done.wait_for(std::chrono::seconds(20)) == std::future_status::ready;
  });
  rig.queue(3);
  queued.set_value();
  rig.engine->finish();
  CHECK(was_let_go);
  CHECK(rig.device->allocations() == allocations);
}

TEST_CASE("replay passes its self-test, unless captures are wrong or fail", "[fast-paths]") {
  if (!test::world().leads()) return;
  const auto device = test::device();
  const Backend backend = backend_of(device->kind());
  AttentionShape in_fp16 = shape;
  in_fp16.type = DType::fp16;
  CHECK(try_replay(*device, backend, in_fp16).empty());

  device->interpose(Lane::compute, std::make_unique<Faulty>(device->compute()));
  CHECK(try_replay(*device, backend, in_fp16).starts_with("row 0 of its gradient of Q is off"));
  static_cast<Faulty&>(device->compute()).throws = true;
  CHECK(try_replay(*device, backend, in_fp16) == "out of memory");

  // In a run, the kernels are launched one by one instead.
  std::vector<std::string> reasons;
  Replayer replayer(device->compute(), [&](const std::string& reason) { reasons.push_back(reason); });
  int runs = 0;
  const LazyText text = [] { return "same"; };
  for (int step = 0; step < 4; ++step) {
    replayer.perform(text, [&] {
      for (int i = 0; i < 2; ++i) replayer.launch({.name = text, .operands = text}, [&] { ++runs; });
    });
  }
  replayer.synchronize();
  CHECK(runs == 8);
  CHECK(reasons == std::vector<std::string>{"out of memory"});
}

TEST_CASE("an attention kernel is used only if it agrees with the plain one, on every rank", "[fast-paths]") {
  const Silence silence;
  const Ranks& ranks = test::world();
  const Backend sound = with_candidate({.forward = cpu::attend, .backward = cpu::attend_backward});
  const Backend wrong = with_candidate({.forward = cpu::attend, .backward = forgets_a_row});
  const Backend unfit = with_candidate({.supports = [](const AttentionBackward&) { return Support{"too old"}; }});
  // A CPU stream stays broken after a failure, where a GPU's does not.
  const auto fault = [](const Backend& backend) {
    return try_attention(*open_cpu(1), backend, backend.attention.front(), shape).fault;
  };
  CHECK(fault(sound).empty());
  CHECK(fault(wrong).starts_with("row 5 of its gradient of K is off"));
  CHECK(fault(with_candidate({.forward = refuses})) == "no plan");

  const auto device = open_cpu(1);
  CHECK(try_cudnn_attention(*device, sound, shape).empty());
  CHECK(try_cudnn_attention(*device, unfit, shape) == "a planted kernel: too old");
  using enum AttentionKernel;
  CHECK(choose_attention(cudnn, *device, sound, shape, ranks) == cudnn);
  CHECK(choose_attention(flash, *device, sound, shape, ranks) == flash);
  CHECK(with_tested_attention(*device, sound, shape, ranks).attention.front().state == on);
  for (const Backend& bad : {wrong, unfit}) {
    const Backend& mine = ranks.rank() == ranks.size() - 1 ? bad : sound;
    CHECK(choose_attention(cudnn, *device, mine, shape, ranks) == flash);
    CHECK(with_tested_attention(*device, mine, shape, ranks).attention.front().state == untested);
  }
}

TEST_CASE("attention goes to the first kernel that is on and supports it", "[fast-paths]") {
  Backend backend;
  backend.attention = {
      {{.forward = [](const Attention& a) { a.out.at<float>(0, 0) = 1; }, .state = untested},
       {.forward = [](const Attention& a) { a.out.at<float>(0, 0) = 2; },
        .supports = [](const AttentionBackward& work) { return Support{work.forward.window > 0 ? "no window" : ""}; },
        .state = on},
       {.name = "the last",
        .forward = [](const Attention& a) { a.out.at<float>(0, 0) = 3; },
        .supports = [](const AttentionBackward& work) { return Support{work.forward.window > 1 ? "too wide" : ""}; },
        .state = on}}};
  const auto taker = [&](int64_t window) {
    const auto device = open_cpu(1);
    float mark = 0;
    std::array<int32_t, 2> starts{0, 1};
    const Boundaries rows{Tensor::dense(starts.data(), DType::int32, 1, 2), starts.data(), 1};
    const Tensor token = Tensor::dense(&mark, DType::fp32, 1, 1);
    Kernels(device->compute(), backend).attend({token, token, token, token, {}, rows, rows, 1, window});
    device->compute().synchronize();
    return mark;
  };
  CHECK(taker(0) == 2);
  CHECK(taker(1) == 3);
  CHECK_THROWS_WITH(taker(2), Catch::Matchers::EndsWith("the last: too wide"));
}

TEST_CASE("the dry run of a GPU puts cuDNN's workspace in the arena, in any build", "[fast-paths]") {
  if (!test::world().leads()) return;
  Recipe recipe = test::small_recipe("qwen3");
  recipe.architecture.head_size = 64;
  recipe.type = DType::bf16;
  recipe.sequence_length = 2048;
  const auto arena = [&](DeviceKind kind) {
    return dry_run(RankPlan(recipe, {}, 0), kind, open_dry_mesh(0, {})).arena();
  };
  // With grouped queries, 8 bytes for each element of Q, on the tokens and as much padding.
  const int64_t sums = 8 * recipe.architecture.heads * 64 * 2 * 2048;
  CHECK(arena(DeviceKind::cuda) - arena(DeviceKind::cpu) > sums * 3 / 4);
  CHECK(arena(DeviceKind::cuda) - arena(DeviceKind::cpu) < sums + (3 << 20));
}

TEST_CASE("fp8 that fails its self-test on one rank is an error on all", "[fast-paths]") {
  const auto device = open_cpu(1);
  Recipe recipe{.type = DType::bf16, .fp8 = true};
  Backend backend = backend_of(DeviceKind::cpu);
  CHECK_NOTHROW(self_test_fp8(recipe, *device, backend, test::world()));
  if (test::world().rank() == test::world().size() - 1) backend.gemm = [](const Gemm&) {};
  CHECK_THROWS_WITH(self_test_fp8(recipe, *device, backend, test::world()),
                    Catch::Matchers::StartsWith("train.precision is fp8, which failed its self-test"));
  recipe.fp8 = false;
  CHECK_NOTHROW(self_test_fp8(recipe, *device, backend, test::world()));
}

TEST_CASE("decoding passes its self-test, unless a kernel misses the keys' number on the device", "[fast-paths]") {
  if (!test::world().leads()) return;
  const auto device = test::device();
  const AttentionShape windowed{DType::fp16, 1, 300, 4, 2, 64, 70};
  if (device->has_bf16()) CHECK(try_decoding(*device, backend_of(device->kind()), windowed).empty());

  Backend backend = backend_of(DeviceKind::cpu);
  backend.attention.front().forward = [](const Attention& attention) {
    Attention all_keys = attention;
    const std::array<int32_t, 2> keys{0, static_cast<int32_t>(attention.k.rows)};
    all_keys.keys.on_host = keys.data();
    all_keys.keys.has_gaps = false;
    cpu::attend(all_keys);
  };
  CHECK(try_decoding(*open_cpu(1), backend, windowed).starts_with("row 0 of its output is off"));
}

namespace {

/// From one pass over the whole text.
std::vector<float> logits_after(Engine& engine, const std::vector<int32_t>& text) {
  Continuation alone(engine, {}, {1, std::ssize(text)});
  alone.begin(0, text);
  const std::span logits = alone.advance().at(0).logits;
  return {logits.begin(), logits.end()};
}

bool are_close(std::span<const float> found, std::span<const float> expected, float tolerance) {
  return std::ranges::equal(found, expected, [&](float a, float b) { return std::abs(a - b) < tolerance; });
}

}  // namespace

TEST_CASE("from the third token on, a decoding step is one launch, with the logits of a whole pass", "[fast-paths]") {
  if (!test::world().leads()) return;
  for (const char* family : {"gptj", "gpt2", "qwen3"}) {
    for (const bool offloads : {false, true}) {
      Recipe recipe = test::small_recipe(family);
      recipe.tuning.trains = false;
      recipe.batch_size = 1;
      recipe.type = on_gpu ? DType::fp16 : DType::fp32;
      recipe.architecture.head_size = 8;
      recipe.architecture.blocks[1].window = 4;
      const Layout layout{.placement = offloads ? Placement{true, true, DType::fp32, Offload::all} : Placement{}};
      Rig rig(recipe, layout, {}, 32768, Pacing::threads);
      if (!rig.device->has_bf16()) SKIP("this GPU has no flash attention");
      Continuation continuation(*rig.engine, {}, {3, recipe.sequence_length}, rig.replayer);
      continuation.begin(0, {7, 3, 50});
      continuation.begin(2, {11});
      continuation.advance();
      for (int32_t step = 1; 3 + step <= recipe.sequence_length; ++step) {
        CAPTURE(family, offloads, step);
        continuation.append(0, step * 11 % 53);
        continuation.append(2, step * 7 % 53);
        const int64_t before = rig.engine->finished();
        const std::vector found = continuation.advance();
        CHECK(rig.engine->finished() - before == (offloads || step <= 2 ? 1 : 0));
        REQUIRE(found.size() == 2);
        for (const auto& [slot, logits] : found)
          CHECK(are_close(logits, logits_after(*rig.engine, continuation.text(slot)), on_gpu ? 0.05F : 1e-4F));
      }
    }
  }
}

TEST_CASE("decoding between steps gives the logits of a whole pass, with room for a cache or without", "[fast-paths]") {
  if (!test::world().leads() || on_gpu) return;
  const Recipe recipe = test::small_recipe("qwen3");
  Rig rig(recipe, {}, {}, 0, Pacing::hold_compute);
  rig.train(1);
  for (const int64_t length : {recipe.sequence_length, int64_t{1} << 30}) {
    // More tokens than a pass holds. The second round shares their beginnings with the cache.
    std::vector<std::vector<int32_t>> texts(5);
    for (int32_t i = 0; i < 5 * (recipe.sequence_length - 2); ++i) texts[i % 5].push_back(i * 7 % 53);
    for (int round = 0; round < 2; ++round) texts.push_back(texts[round]), texts.back().back() = 1;
    std::vector<std::vector<float>> expected;
    expected.reserve(texts.size());
    for (const auto& text : texts) expected.push_back(logits_after(*rig.engine, text));
    Continuation continuation(*rig.engine, {}, {5, length});
    CHECK(continuation.is_cached() == (length == recipe.sequence_length));
    for (int64_t first = 0; first < std::ssize(texts); first += continuation.slots()) {
      int64_t waiting = std::min(continuation.slots(), std::ssize(texts) - first);
      for (int64_t slot = 0; slot < waiting; ++slot) continuation.begin(slot, texts[first + slot]);
      while (waiting > 0) {
        for (const auto& [slot, logits] : continuation.advance()) {
          CHECK(are_close(logits, expected[first + slot], 1e-4F));
          --waiting;
        }
      }
    }
  }
}

}  // namespace trainer
