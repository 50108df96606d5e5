#include "train/engine.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/error.h"

namespace trainer {

Engine::Engine(Blueprint blueprint, Device& device, Mesh mesh, const Kernels& kernels)
    : blueprint_(std::move(blueprint)),
      device_(device),
      mesh_(std::move(mesh)),
      kernels_(kernels),
      footprint_(rehearse(blueprint_, device.kind(), open_dry_mesh(blueprint_.rank, mesh_.shape))),
      executor_(blueprint_, device, mesh_, kernels),
      device_words_(device.allocate(batch_bytes(blueprint_), Tier::device)) {
  executor_.arena().reserve(footprint_.arena());
  for (Slot& slot : slots_) {
    slot.words = device.allocate(batch_bytes(blueprint_), Tier::pinned_host);
    slot.state = device.allocate(sizeof(op::StepState), Tier::pinned_host);
  }
}

void Engine::train(std::span<const Sequence> sequences, int64_t step, double lr) {
  queue({.goal = Rhythm::Goal::train, .step = step, .lr = lr, .late = late_}, sequences, nullptr);
  if (!blueprint_.draining.empty()) late_ = {step, lr};
}

void Engine::evaluate(std::span<const Sequence> sequences, const Decoding* decoding) {
  if (late_) drain();
  queue({.goal = Rhythm::Goal::evaluate}, sequences, decoding);
}

void Engine::drain() {
  if (late_) {
    executor_.arena().replay(footprint_.plan(Rhythm::Goal::drain));
    executor_.run({.goal = Rhythm::Goal::drain, .late = std::exchange(late_, {})});
  }
  for (Stream* stream : {&device_.compute(), &device_.transfer(), &device_.outbound()}) stream->synchronize();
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
                                 blueprint_.token_share, memory, decoding));
  }
  work.batches = batches;
  work.targets = slot.result.targets;

  Stream& stream = device_.compute();
  stream.copy(device_words_.get(), slot.words.get(), batch_bytes(blueprint_));
  executor_.arena().replay(footprint_.plan(work.goal));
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
