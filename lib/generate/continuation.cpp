#include "generate/continuation.h"

#include <cstring>

#include "base/error.h"

namespace trainer {

Continuation::Continuation(Engine& engine, Ranks ranks, int64_t length, Replayer* replayer)
    : engine_(engine), ranks_(std::move(ranks)), replayer_(replayer), length_(length) {
  const RankPlan& plan = engine.rank_plan();
  const Architecture& model = plan.recipe.architecture;
  Device& device = engine.device();
  host_logits_ = device.allocate(model.vocabulary * size_of(DType::fp32), Tier::pinned_host);
  if (replayer != nullptr) {
    host_step_ = device.allocate(sizeof(Step), Tier::pinned_host);
    device_step_ = device.allocate(sizeof(Step), Tier::device);
  }
  const auto& layers = plan.decoder.layers;
  blocks_ = Range{layers[plan.layers.begin]->block, layers[plan.layers.end - 1]->block + 1}.overlap({0, model.layers});
  // The fillers that even out the tensor ranks' shares follow the text, until the next tokens overwrite them.
  const int tensor = plan.layout.mesh.tensor;
  Tensor cache = Tensor::dense(nullptr, plan.recipe.type, 2 * blocks_.size() * (length + tensor - 1),
                               model.kv_heads_of_one(tensor) * model.head_size);
  if (plan.recipe.tuning.trains) {
    const std::span spare = engine.spare_memory();
    if (ranks_.largest({cache.bytes() - std::ssize(spare)}).front() > 0) return;
    cache.data = spare.data();
  } else {
    own_cache_ = device.allocate(cache.bytes(), Tier::device);
    cache.data = own_cache_.get();
  }
  engine.kernels().zero(cache_ = cache);
}

/// No operand of any kernel then depends on the token, its position or another batch's words.
void Continuation::on_batch(Batch& batch) {
  if (!replays()) return;
  const auto words = [&](size_t offset, int64_t count) {
    return Tensor::dense(device_step_.get() + offset, DType::int32, 1, count);
  };
  batch.ids = words(offsetof(Step, id), 1);
  batch.positions = words(offsetof(Step, position), 1);
  batch.sequences.on_device = words(offsetof(Step, rows), 2);
  batch.scored = words(offsetof(Step, rows), 1);
  batch.by_position = {batch.positions, batch.scored, batch.sequences.on_device};
  batch.keys = {words(offsetof(Step, keys), 2), nullptr, length_};
}

void Continuation::on_attention(const Batch& batch, int64_t block, Attention& attention) {
  if (!is_cached()) return;
  const int64_t rows = cache_.rows / (2 * blocks_.size());
  for (int64_t index = 2 * (block - blocks_.begin); Tensor* fresh : {&attention.k, &attention.v}) {
    const Tensor cache = cache_.row_range(Range{0, replays() ? rows : past_ + batch.tokens}.shifted(index++ * rows));
    if (replays()) {
      engine_.kernels().run(op::Scatter{.table = cache, .x = *fresh, .groups = batch.by_position});
    } else {
      engine_.kernels().copy(cache.row_range({past_, cache.rows}), *fresh);
    }
    *fresh = cache;
  }
}

void Continuation::on_logits(const op::Logits& logits) {
  logits_ = logits.values;
  if (logits.bias) engine_.kernels().run(op::Combine{.out = logits_, .x = logits_, .bias = logits.bias});
  fetch_logits();
}

void Continuation::fetch_logits() {
  engine_.device().compute().copy(host_logits_.get(), logits_.data, logits_.bytes());
}

void Continuation::forward() {
  Sequence sequence{{text_.begin() + past_, text_.end()}, std::vector<int32_t>(text_.size() - past_, -1), {0}};
  sequence.targets.back() = 0;  // Only a token with a target has logits.
  engine_.evaluate({&sequence, 1}, this);
  engine_.finish();
}

void Continuation::replay() {
  Stream& stream = engine_.device().compute();
  const auto position = static_cast<int32_t>(past_);
  *reinterpret_cast<Step*>(host_step_.get()) = {text_.back(), position, {0, position + 1}};
  stream.copy(device_step_.get(), host_step_.get(), sizeof(Step));
  if (graph_) {
    stream.submit(graph_);
    fetch_logits();
  } else {
    graph_ = replayer_->perform_as_one([&] { forward(); });
  }
  stream.synchronize();
}

std::vector<float> Continuation::append(const std::vector<int32_t>& tokens) {
  ensure(!tokens.empty() && std::ssize(tokens) <= room(), "a continuation has room for the tokens");
  text_.insert(text_.end(), tokens.begin(), tokens.end());
  replays() ? replay() : forward();
  if (is_cached()) past_ = std::ssize(text_);
  // One tensor group has the logits, and its ranks have the vocabulary in order.
  std::string parts;
  const std::string own(reinterpret_cast<const char*>(host_logits_.get()), logits_.bytes());
  for (const std::string& part : ranks_.gather(own)) parts += part;
  std::vector<float> logits(parts.size() / sizeof(float));
  std::memcpy(logits.data(), parts.data(), parts.size());
  return logits;
}

}  // namespace trainer
