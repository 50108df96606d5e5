#include "train/engine.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/error.h"

namespace trainer {
namespace {

int64_t step_bytes(const Blueprint& blueprint) {
  return blueprint.micro_batches * batch_words(blueprint.micro_batch_tokens) * size_of(DType::int32);
}

/// Every buffer grows with the tokens and the targets, so this batch needs the most of each.
Batch largest_batch(int64_t tokens) {
  const Tensor words = Tensor::dense(dry_address(0), DType::int32, 1, tokens);
  const op::Grouping groups{words, words, words};
  return {tokens, words, words, words, {}, {}, groups, groups, words, words, words, words};
}

}  // namespace

Footprint rehearse(const Blueprint& blueprint, DeviceKind kind, const Mesh& dry_mesh) {
  DryDevice device(kind);
  Executor executor(blueprint, device, dry_mesh, Kernels(device));
  const std::vector<Batch> batches(blueprint.micro_batches, largest_batch(blueprint.micro_batch_tokens));
  const auto plan = [&](Rhythm::Goal goal) {
    executor.arena().begin_rehearsal();
    executor.run({goal, batches});
    return executor.arena().end_rehearsal();
  };
  Footprint footprint{.evaluation = plan(Rhythm::Goal::evaluate), .store = executor.store().sizes()};
  footprint.training = plan(Rhythm::Goal::train);
  const StoreSizes& store = footprint.store;
  footprint.other = device.peak_memory() - store.weights - store.gradients - store.optimizer + step_bytes(blueprint);
  return footprint;
}

Engine::Engine(Blueprint blueprint, Device& device, Mesh mesh, const Kernels& kernels)
    : blueprint_(std::move(blueprint)),
      device_(device),
      mesh_(std::move(mesh)),
      kernels_(kernels),
      footprint_(rehearse(blueprint_, device.kind(), open_dry_mesh(blueprint_.rank, mesh_.shape))),
      executor_(blueprint_, device, mesh_, kernels),
      device_words_(device.allocate(step_bytes(blueprint_), Tier::device)) {
  executor_.arena().reserve(footprint_.arena());
  for (Slot& slot : slots_) {
    slot.words = device.allocate(step_bytes(blueprint_), Tier::pinned_host);
    slot.state = device.allocate(sizeof(op::StepState), Tier::pinned_host);
  }
}

void Engine::train(std::span<const Sequence> sequences, int64_t step, double lr) {
  queue({.goal = Rhythm::Goal::train, .step = step, .lr = lr}, sequences, nullptr);
}

void Engine::evaluate(std::span<const Sequence> sequences, const Decoding* decoding) {
  queue({.goal = Rhythm::Goal::evaluate}, sequences, decoding);
}

void Engine::queue(Work work, std::span<const Sequence> sequences, const Decoding* decoding) {
  ensure(unfinished() < std::ssize(slots_), "at most two steps are unfinished");
  ensure(std::ssize(sequences) <= blueprint_.recipe.batch_size, "a step is no larger than the batch size");
  Slot& slot = slots_[queued_++ % slots_.size()];
  slot.result = {};
  for (const Sequence& sequence : sequences) {
    ensure(std::ssize(sequence.tokens) <= blueprint_.recipe.sequence_length, "a sequence fits the sequence length");
    slot.result.tokens += std::ssize(sequence.tokens);
    slot.result.targets += std::ranges::count_if(sequence.targets, [](int32_t target) { return target >= 0; });
  }

  const Range mine = even_part(std::ssize(sequences), mesh_.shape.data(), mesh_.data_rank());
  const int64_t length = blueprint_.recipe.sequence_length;
  std::vector<Batch> batches;
  for (int64_t i = 0; i < blueprint_.micro_batches; ++i) {
    const Range own = even_part(mine.size(), blueprint_.micro_batches, i).shifted(mine.begin);
    const int64_t offset = i * batch_words(blueprint_.micro_batch_tokens);
    const BatchMemory memory{reinterpret_cast<int32_t*>(slot.words.get()) + offset,
                             reinterpret_cast<int32_t*>(device_words_.get()) + offset};
    batches.push_back(pack_batch(sequences.subspan(own.begin, own.size()), own.begin * length, length,
                                 mesh_.shape.tensor, memory, decoding));
  }
  work.batches = batches;
  work.targets = slot.result.targets;

  Stream& stream = device_.compute();
  stream.copy(device_words_.get(), slot.words.get(), step_bytes(blueprint_));
  executor_.arena().replay(work.goal == Rhythm::Goal::train ? footprint_.training : footprint_.evaluation);
  executor_.run(work);
  stream.copy(slot.state.get(), optimizer().state(), sizeof(op::StepState));
  slot.done = stream.record();
}

StepResult Engine::finish() {
  ensure(unfinished() > 0, "a step was queued");
  Slot& slot = slots_[finished_++ % slots_.size()];
  slot.done.synchronize();
  std::memcpy(&slot.result.state, slot.state.get(), sizeof(op::StepState));
  return slot.result;
}

}  // namespace trainer
