#include "generate/continuation.h"

#include "base/error.h"

namespace trainer {

Continuation::Continuation(Device& device, const Shape& shape, Forward forward, Replayer* replayer)
    : device_(device),
      forward_(std::move(forward)),
      replayer_(replayer),
      host_step_(reinterpret_cast<Decoding::Step*>(allocate(sizeof(Decoding::Step), Tier::pinned_host))),
      device_step_(reinterpret_cast<Decoding::Step*>(allocate(sizeof(Decoding::Step), Tier::device))),
      logits_(reinterpret_cast<float*>(allocate(shape.model.vocabulary * size_of(DType::fp32), Tier::pinned_host))) {
  const Architecture& model = shape.model;
  const auto matrix = [&](DType type, int64_t rows, int64_t cols) {
    return Tensor::dense(allocate(rows * cols * size_of(type), Tier::device), type, rows, cols);
  };
  for (int64_t block = 0; block < model.layers; ++block) {
    for (std::vector<Tensor>* caches : {&decoding_.keys, &decoding_.values}) {
      const Tensor& cache = caches->emplace_back(matrix(shape.type, shape.length, model.kv_heads * model.head_size));
      device.compute().fill(cache.data, 0, cache.bytes());
    }
  }
  decoding_.logits = matrix(DType::fp32, 1, model.vocabulary);
}

std::byte* Continuation::allocate(int64_t bytes, Tier tier) {
  return memory_.emplace_back(device_.allocate(bytes, tier)).get();
}

void Continuation::step(const Sequence& token) {
  const auto position = static_cast<int32_t>(decoding_.past);
  *host_step_ = {token.tokens.front(), position, {0, position + 1}};
  device_.compute().copy(device_step_, host_step_, sizeof(Decoding::Step));
  if (graph_) return device_.compute().submit(graph_);
  Decoding on_device = decoding_;
  on_device.step = device_step_;
  graph_ = replayer_->perform_as_one([&] { forward_(token, on_device); });
}

std::span<const float> Continuation::append(const std::vector<int32_t>& tokens) {
  ensure(decoding_.past + std::ssize(tokens) <= decoding_.keys.front().rows, "the cache has room for the tokens");
  const Sequence sequence{tokens, std::vector<int32_t>(tokens.size(), -1), {0}};
  replayer_ != nullptr&& tokens.size() == 1 ? step(sequence) : forward_(sequence, decoding_);
  device_.compute().copy(logits_, decoding_.logits.data, decoding_.logits.bytes());
  device_.compute().synchronize();
  decoding_.past += std::ssize(tokens);
  return {logits_, static_cast<size_t>(decoding_.logits.cols)};
}

}  // namespace trainer
