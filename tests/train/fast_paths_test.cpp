// Replay and the trials of fast paths. On the CPU a capture keeps the works with their operands, as a graph does.

#include "train/fast_paths.h"

#include <catch2/catch_test_macros.hpp>
#include <future>

#include "base/error.h"
#include "checkpoint/loading.h"
#include "device/replayer.h"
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
    counts = &front->counts();
    device->interpose(Lane::compute, std::move(front));
    engine.emplace(Blueprint(recipe, layout, ranks.rank()), *device, open_mesh(ranks, layout.mesh, device->kind()),
                   Kernels(*device));
    load_weights(engine->store(), engine->blueprint().decoder.parameters, random_source(recipe.seed), *device,
                 engine->kernels(), ranks);
  }

  /// The tokens are new in every step. So are the number of targets, and the first boundary of each sequence.
  void queue(int64_t step) {
    const Recipe& recipe = engine->blueprint().recipe;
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

Backend with_even(void (*forward)(const Attention&), void (*backward)(const AttentionBackward&)) {
  Backend backend = backend_of(DeviceKind::cpu);
  backend.even = {forward, backward};
  return backend;
}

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

TEST_CASE("replay passes its trial, unless captures are wrong or fail", "[fast-paths]") {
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

TEST_CASE("a second attention must agree with the first, on every rank", "[fast-paths]") {
  const auto device = open_cpu(1);
  const Ranks& ranks = test::world();
  const Backend sound = with_even(cpu::attend, cpu::attend_backward);
  const Backend wrong = with_even(cpu::attend, forgets_a_row);
  CHECK(try_even_attention(*device, sound, shape).empty());
  CHECK(try_even_attention(*device, wrong, shape).starts_with("row 5 of its gradient of K is off"));
  CHECK(try_even_attention(*device, with_even(refuses, cpu::attend_backward), shape).starts_with("no plan"));

  // A CPU stream stays broken after a failure, where a GPU's does not.
  const auto fresh = open_cpu(1);
  using enum AttentionKernel;
  CHECK(choose_attention(cudnn, *fresh, sound, shape, ranks) == cudnn);
  CHECK(choose_attention(flash, *fresh, sound, shape, ranks) == flash);
  CHECK(choose_attention(cudnn, *fresh, ranks.rank() == ranks.size() - 1 ? wrong : sound, shape, ranks) == flash);
}

TEST_CASE("the second attention gets only whole sequences of its length", "[fast-paths]") {
  Backend backend{.attention = [](const Attention& a) { a.out.at<float>(0, 0) = 1; }};
  backend.even = {[](const Attention& a) { a.out.at<float>(0, 0) = 2; }, nullptr, 4};
  const auto device = open_cpu(1);
  const auto taker = [&](std::vector<int32_t> starts, int64_t longest, int64_t window, int64_t past = 0) {
    float mark = 0;
    const Boundaries rows{Tensor::dense(starts.data(), DType::int32, 1, std::ssize(starts)), starts.data(), longest};
    const auto tokens = [&](int64_t more) { return Tensor::dense(&mark, DType::fp32, starts.back() + more, 1); };
    Kernels(device->compute(), backend).attend({tokens(0), tokens(past), {}, tokens(0), {}, rows, rows, 1, window});
    device->compute().synchronize();
    return mark;
  };
  CHECK(taker({0, 4, 8}, 4, 0) == 2);
  CHECK(taker({0, 4}, 4, 4) == 2);
  CHECK(taker({0, 4}, 4, 3) == 1);
  CHECK(taker({0, 4, 7}, 4, 0) == 1);
  CHECK(taker({0, 2, 4}, 2, 0) == 1);
  CHECK(taker({0, 4}, 4, 0, 3) == 1);
}

}  // namespace trainer
