#pragma once

#include <functional>
#include <span>

#include "device/device.h"
#include "device/replayer.h"
#include "families/architecture.h"
#include "model/batch.h"

namespace trainer {

/// One sequence's way through a model on one rank, with a cache of its keys and values.
class Continuation {
 public:
  /// Runs the model's forward pass on the device's compute stream.
  using Forward = std::function<void(const Sequence& sequence, const Decoding& decoding)>;

  struct Shape {
    const Architecture& model;
    DType type;
    int64_t length;  ///< the most tokens

    int64_t cache_bytes() const { return 2 * model.layers * length * model.kv_heads * model.head_size * size_of(type); }
  };

  /// `replayer` is the compute stream, or null. With it, the steps of single tokens read their token and position on
  /// the device. If such a step is one run of kernels, as it is with resident weights, `forward` is called for the
  /// first two, and each later one is a single launch.
  Continuation(Device& device, const Shape& shape, Forward forward, Replayer* replayer);
  Continuation(const Continuation&) = delete;
  Continuation& operator=(const Continuation&) = delete;
  ~Continuation() { device_.drain(); }

  /// Returns the logits of the token that follows. They last until the next call.
  std::span<const float> append(const std::vector<int32_t>& tokens);

 private:
  std::byte* allocate(int64_t bytes, Tier tier);
  void step(const Sequence& token);

  Device& device_;
  Forward forward_;
  Replayer* replayer_;
  std::vector<Buffer> memory_;
  Decoding decoding_;
  Decoding::Step* host_step_;
  Decoding::Step* device_step_;
  float* logits_;
  std::function<void()> graph_;
};

}  // namespace trainer
